//! Joins `sql/install/*.sql` for cargo-pgrx, in the order of their names, as `scripts/install-extension` does.

use std::path::PathBuf;
use std::{env, fs, io};

const PARTS: &str = "sql/install";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PARTS}");
    let mut parts: Vec<PathBuf> = fs::read_dir(PARTS)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    parts.retain(|path| path.extension().is_some_and(|extension| extension == "sql"));
    parts.sort();
    let script: String = parts.iter().map(fs::read_to_string).collect::<io::Result<_>>()?;

    // The macro takes only a literal, so the whole call is written here.
    let call = format!("pgrx::extension_sql!({script:?}, name = \"install\", bootstrap);");
    fs::write(PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("schema.rs"), call)
}
