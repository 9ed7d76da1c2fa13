//! Which of Synapse's tables the task covers: the meaning of `synapse_prune.reclaim_tables`.

use crate::contract::{self, TableUse, Task};
use crate::pg::Oid;
use crate::synapse::Synapse;
use crate::{settings, words};

const EVERY_TABLE: &str = "*";

/// One entry of the list.
struct Entry {
    /// In lower case and without quotes, with its schema if one was given.
    name: String,
    is_excluded: bool,
}

impl Entry {
    fn parse(typed: &str) -> Self {
        let name = typed.trim_start_matches(['-', '+']).replace(['"', '\''], "");
        Self { name: name.trim().to_owned(), is_excluded: typed.starts_with('-') }
    }

    fn names(&self, synapse: &Synapse, table: &str) -> bool {
        let qualified = |name| synapse.qualified(name).replace('"', "").to_lowercase();
        match self.name.rsplit_once('.') {
            None => self.name == EVERY_TABLE || self.name.eq_ignore_ascii_case(table),
            Some((_, EVERY_TABLE)) => self.name == qualified(EVERY_TABLE),
            Some(_) => self.name == qualified(table),
        }
    }
}

fn entries() -> Vec<Entry> {
    settings::reclaim_tables().iter().map(|typed| Entry::parse(typed)).collect()
}

/// With those that its role does not own, so that the task can say why their dead space stays.
fn tables_of(synapse: &Synapse) -> Vec<(Oid, String)> {
    [synapse.all_tables(), synapse.unowned_tables()].concat()
}

/// The tables that the list names and those that a task changes, less those that it excludes.
/// A list of nothing but exclusions starts from every table.
pub fn covered_tables(synapse: &Synapse) -> Vec<(Oid, String)> {
    let (excluded, included): (Vec<_>, Vec<_>) = entries().into_iter().partition(|entry| entry.is_excluded);
    let starts_from_all = included.is_empty() && !excluded.is_empty();
    let changed = contract::tasks().flat_map(Task::tables).filter(TableUse::is_changed);
    let changed: Vec<_> = changed.map(|used| used.table).collect();

    let mut tables = tables_of(synapse);
    tables.retain(|(_, table)| {
        let is_among = |entries: &[Entry]| entries.iter().any(|entry| entry.names(synapse, table));
        let is_wanted = starts_from_all || changed.contains(&table.as_str()) || is_among(&included);
        is_wanted && !is_among(&excluded)
    });
    tables
}

/// A sentence on the names that are not Synapse's tables.
pub fn unknown_tables(synapse: &Synapse) -> Option<String> {
    let tables = tables_of(synapse);
    let mut unknown = entries();
    unknown.retain(|entry| !tables.iter().any(|(_, table)| entry.names(synapse, table)));
    if unknown.is_empty() {
        return None;
    }
    let names = unknown.into_iter().map(|entry| entry.name).collect::<Vec<_>>().join(", ");
    Some(format!(
        "synapse_prune.reclaim_tables names a table that Synapse does not have: {}.",
        words::shortened(&names)
    ))
}
