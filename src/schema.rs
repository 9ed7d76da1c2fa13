//! What cargo-pgrx needs: the install script, which `build.rs` joins from `sql/install`, and a test that it arrived.

include!(concat!(env!("OUT_DIR"), "/schema.rs"));

#[cfg(feature = "pg_test")]
#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    #[pg_test]
    fn the_script_reaches_the_library() {
        let status = Spi::get_one::<String>("SELECT status FROM prune_now(ARRAY['state_groups'], dry_run => true)");
        assert_eq!(status, Ok(Some("refused".to_owned())), "this database has no Synapse");
    }

    #[pg_test]
    fn the_first_release_can_be_updated() {
        let query = "SELECT path IS NOT NULL FROM pg_extension_update_paths('synapse_prune')
                     WHERE source = '0.1.0' AND target = $1";
        assert_eq!(Spi::get_one_with_args::<bool>(query, &[env!("CARGO_PKG_VERSION").into()]), Ok(Some(true)));
    }
}

/// `#[pg_test]` looks for this at the root of the crate.
#[cfg(all(test, feature = "pg_test"))]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
