//! The JSON of `prune_shapes_sync()`.

use std::fmt;

use pgrx::datum::{AnyElement, Interval};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use crate::pg::publishing::input::{self, Oversized};
use crate::pg::report::{Code, bad_argument, fail, required};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Sql, server};
use crate::tasks::publications::shape::{self, Request};
use crate::words;

const MAX_BYTES: usize = 64 << 20;
const MAX_SHAPES: usize = 500_000;
/// Each may need locks, of which the server has a few thousand.
const MAX_TABLES: usize = 1000;
const MAX_NAME_BYTES: usize = 512;
const FORMAT: &str = concat!(
    r#"Give an array such as [{"id": "a", "table": "public.items", "columns": ["id"], "filter": "id > 5"}]. "#,
    "Only id and table are required, and [] means no shapes."
);

/// A misspelt key is an error, or a typing mistake would quietly publish a whole table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with the keys id and table")]
pub struct Entry {
    id: String,
    table: String,
    columns: Option<Vec<String>>,
    filter: Option<String>,
    expires_in: Option<String>,
}

pub fn argument(shapes: Option<AnyElement>) -> String {
    match input::jsonb_argument(required("shapes", shapes, FORMAT), MAX_BYTES) {
        Ok(text) => text,
        Err(Oversized::Whole) => too_large(&format!("at most {}", words::bytes(MAX_BYTES as i64))),
        Err(Oversized::Numbers) => {
            bad_argument("shapes is malformed: it has numbers, where only strings belong", FORMAT)
        }
    }
}

fn too_large(limit: &str) -> ! {
    let hint = "Sync some of the shapes, and add the others with prune_shape_add() in the same transaction.";
    fail(Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("one sync takes {limit}"), hint)
}

/// Keeps what it has read, so that an error can say which shape is at fault.
struct Entries<'a>(&'a mut Vec<Entry>);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(entry) = entries.next_element()? {
            server::check_for_interrupts();
            self.0.push(entry);
            if self.0.len() > MAX_SHAPES {
                return Err(de::Error::custom("too many"));
            }
        }
        Ok(())
    }
}

pub fn parse(text: &str) -> Vec<Entry> {
    if !text.starts_with('[') {
        bad_argument("shapes must be a JSON array", FORMAT);
    }
    let mut entries = Vec::new();
    if let Err(error) = serde_json::Deserializer::from_str(text).deserialize_seq(Entries(&mut entries)) {
        if entries.len() > MAX_SHAPES {
            too_large(&format!("at most {}", words::count(MAX_SHAPES as i64, "shape")));
        }
        // The position is one in the server's rendering of the value, which the caller has never seen.
        let error = error.to_string();
        let cause = error.rsplit_once(" at line ").map_or(error.as_str(), |parts| parts.0);
        let cause = words::shortened(cause);
        bad_argument(format!("shape number {} in the array is malformed: {cause}", entries.len() + 1), FORMAT);
    }
    entries
}

/// Looks up the names and works out the expiries, each once.
pub fn resolve(entries: &[Entry]) -> Vec<Request<'_>> {
    let (mut tables, mut expiries) = (FxHashMap::default(), FxHashMap::default());
    let mut requests = Vec::with_capacity(entries.len());
    for entry in entries {
        shape::check_id(&entry.id);
        let table = *tables.entry(&entry.table).or_insert_with(|| {
            let hint = "Write it as in SQL, with double quotes around a name that has capitals or spaces.";
            reading(entry, "table", &entry.table, hint, input::table_named)
        });
        if tables.len() > MAX_TABLES {
            too_large(&format!("shapes of at most {}", words::count(MAX_TABLES as i64, "table")));
        }
        let expires_at = entry.expires_in.as_ref().map(|text| {
            let hint = "Give a length of time, as \"1 hour\".";
            let read = |text: &str| super::expiry(interval(text));
            *expiries.entry(text).or_insert_with(|| reading(entry, "expires_in", text, hint, read))
        });
        let columns = entry.columns.as_ref().map(|names| names.iter().map(String::as_str).collect());
        requests.push(Request { id: &entry.id, table, columns, filter: entry.filter.as_deref(), expires_at });
    }
    requests
}

fn interval(text: &str) -> Interval {
    let query = "SELECT (extract(epoch FROM $1::interval) * 1000000)::bigint";
    Interval::from_micros(Sql::as_current_role().one(query, &[&text]))
}

fn reading<T>(entry: &Entry, key: &str, text: &str, hint: &str, read: impl FnOnce(&str) -> T) -> T {
    if text.len() > MAX_NAME_BYTES {
        bad_argument(format!("the {key} of shape \"{}\" has more than {MAX_NAME_BYTES} bytes", entry.id), hint);
    }
    transaction::catching(|| read(text)).unwrap_or_else(|error| {
        let message = format!("the {key} of shape \"{}\" cannot be used: {}", entry.id, error.message);
        Caught { message, hint: Some(hint.into()), ..error }.raise()
    })
}
