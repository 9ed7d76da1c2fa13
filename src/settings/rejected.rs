//! Finds a setting that the server has rejected. It then uses another value, and only logs or warns, so a typing error
//! in `quarantine` or `abandoned_room_age` would remove what somebody meant to keep.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use crate::pg::{Sql, guc, server, transaction};
use crate::words;

/// A value that was given before this session loaded the library, and so went unchecked until then.
pub struct EarlyValue {
    name: &'static CStr,
    typed: CString,
}

/// Those that were dropped, each after the value that took its place.
static DROPPED: OnceLock<Vec<(Option<CString>, EarlyValue)>> = OnceLock::new();

/// Call before the settings are defined. A background worker has no values but those that [`find`] reads afresh.
pub fn early_values(names: impl Iterator<Item = &'static CStr>) -> Vec<EarlyValue> {
    let early = |name| Some(EarlyValue { name, typed: guc::text_of(name).filter(|typed| !typed.is_empty())? });
    names.filter(|_| server::in_transaction()).filter_map(early).collect()
}

/// Call once they are defined.
pub fn note_dropped(mut values: Vec<EarlyValue>) {
    values.retain(|early| !is_in_force(early));
    DROPPED.get_or_init(|| values.into_iter().map(|early| (guc::text_of(early.name), early)).collect());
}

fn is_in_force(EarlyValue { name, typed }: &EarlyValue) -> bool {
    guc::accepts(name, typed)
        && guc::with_settings([(*name, typed.as_c_str())], || guc::text_of(name)) == guc::text_of(name)
}

pub struct Rejected {
    pub name: String,
    /// Sentences on what is wrong with it, and where to correct it.
    pub advice: String,
}

/// Such a setting in the configuration files, for this database or role, or in this session.
pub fn find() -> Option<Rejected> {
    let configured: Vec<(String, String, String)> = Sql::as_superuser().rows(
        "SELECT name, setting, 'file' FROM pg_file_settings WHERE error IS NOT NULL AND starts_with(lower(name), $2)
         UNION ALL
         SELECT split_part(entry, '=', 1), substr(entry, strpos(entry, '=') + 1),
                CASE WHEN setrole = 0 AND setdatabase <> 0 THEN 'database' ELSE 'role' END
         FROM pg_db_role_setting, unnest(setconfig) entry
         WHERE setdatabase IN (0, $1) AND (setrole = 0 OR pg_get_userbyid(setrole) = session_user)
           AND starts_with(lower(entry), $2)",
        &[&server::database(), &"synapse_prune."],
    );
    let text = |text: &str| CString::new(text).expect("the server's text holds no NUL");
    if let Some((name, value, place)) =
        configured.iter().find(|(name, value, _)| !guc::accepts(&text(name), &text(value)))
    {
        let remedy = match place.as_str() {
            "file" => "Correct it in the server's configuration, and reload.",
            "database" => "As a superuser, correct it with ALTER DATABASE, and connect again.",
            _ => "As a superuser, correct it with ALTER ROLE, and connect again.",
        };
        return Some(Rejected::new(&text(name), &text(value), remedy));
    }
    let (_, early) = DROPPED.get()?.iter().find(|(instead, early)| guc::text_of(early.name) == *instead)?;
    Some(Rejected::new(early.name, &early.typed, "Connect again without that value."))
}

impl Rejected {
    fn new(name: &CStr, value: &CStr, remedy: &str) -> Self {
        let fault = match transaction::catching(|| guc::check(name, value)).err() {
            Some(error) => {
                error.hint.unwrap_or_else(|| format!("PostgreSQL says: {}.", words::shortened(&error.message)))
            }
            None => "Only a superuser may set it.".into(),
        };
        let (name, value) = (name.to_string_lossy().into_owned(), value.to_string_lossy());
        Self { name, advice: format!("It was given as '{}'. {fault} {remedy}", words::shortened(&value)) }
    }
}
