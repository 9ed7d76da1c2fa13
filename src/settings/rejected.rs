//! Finds a setting that the server has rejected. It then uses another value, and says so only in passing, so a typing
//! error in `quarantine` or `abandoned_room_age` would remove what somebody meant to keep.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use crate::pg::{Sql, guc, server};

/// A value that was given before this session loaded the library, and so went unchecked until then.
pub struct Early {
    name: &'static CStr,
    typed: CString,
}

/// Those that were dropped, each after the value that took its place.
static DROPPED: OnceLock<Vec<(Option<CString>, Early)>> = OnceLock::new();

/// Call before the settings are defined. A background worker has no values but those that [`find`] reads afresh.
pub fn early_values(names: impl Iterator<Item = &'static CStr>) -> Vec<Early> {
    let early = |name| Some(Early { name, typed: guc::text_of(name).filter(|typed| !typed.is_empty())? });
    names.filter(|_| server::in_transaction()).filter_map(early).collect()
}

/// Call once they are defined.
pub fn note_dropped(mut values: Vec<Early>) {
    values.retain(|early| !is_in_force(early));
    DROPPED.get_or_init(|| values.into_iter().map(|early| (guc::text_of(early.name), early)).collect());
}

fn is_in_force(Early { name, typed }: &Early) -> bool {
    guc::accepts(name, typed)
        && guc::with_settings([(*name, typed.as_c_str())], || guc::text_of(name)) == guc::text_of(name)
}

/// The name of such a setting, in this session, in the configuration files, or for this database or role.
pub fn find() -> Option<String> {
    let mut dropped = DROPPED.get().into_iter().flatten();
    if let Some((_, early)) = dropped.find(|(instead, early)| guc::text_of(early.name) == *instead) {
        return Some(early.name.to_string_lossy().into_owned());
    }
    let configured: Vec<(String, String)> = Sql::as_superuser().rows(
        "SELECT name, setting FROM pg_file_settings WHERE error IS NOT NULL AND starts_with(lower(name), $2)
         UNION ALL
         SELECT split_part(entry, '=', 1), substr(entry, strpos(entry, '=') + 1)
         FROM pg_db_role_setting, unnest(setconfig) entry
         WHERE setdatabase IN (0, $1) AND (setrole = 0 OR pg_get_userbyid(setrole) = session_user)
           AND starts_with(lower(entry), $2)",
        &[&server::database(), &"synapse_prune."],
    );
    let text = |text: &str| CString::new(text).expect("the server's text holds no NUL");
    configured.into_iter().find(|(name, value)| !guc::accepts(&text(name), &text(value))).map(|(name, _)| name)
}
