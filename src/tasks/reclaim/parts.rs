//! The files that `reclaim` looks after, and what may be done to each.

use crate::outcome::Item;
use crate::pg::{Oid, Sql};
use crate::settings;
use crate::synapse::{Synapse, moves, state};
use crate::tasks::streams;

const OWN_SCHEMA: &str = "synapse_prune";
/// Their rows all expire, so in time vacuum alone empties them.
const OWN_TABLES: [&str; 2] = ["synapse_prune.ledger", "synapse_prune.quarantine"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Heap,
    Toast,
    /// A valid B-tree.
    Index,
}

/// A table's rows, its long values, or one of its indexes.
#[derive(Clone)]
pub struct Part {
    pub oid: Oid,
    pub kind: Kind,
    pub table: Oid,
    /// With its schema, and quoted. For long values, the table's.
    pub name: String,
    pub table_name: String,
    pub qualified_table: String,
    pub owner: Oid,
    pub is_ours: bool,
    pub bytes: i64,
    pub filenode: Oid,
    pub fill_factor: Option<i32>,
    /// The table's rows, by the server's statistics.
    pub rows: i64,
}

/// Synapse's tables that the task covers.
pub fn table_names() -> Vec<String> {
    let state = state::NEEDS.iter().filter(|need| need.written).map(|need| need.table);
    state.chain(streams::pruned_tables()).map(str::to_owned).chain(settings::reclaim_tables()).collect()
}

/// The tables that the task covers: Synapse's, and two of ours.
pub fn covered(synapse: &Synapse) -> Vec<(Oid, String)> {
    let names = table_names();
    let chosen = synapse.all_tables().into_iter().filter(|(_, name)| names.contains(name));
    chosen.map(|(oid, name)| (oid, synapse.qualified(&name))).chain(own_tables()).collect()
}

/// Their names have the schema.
pub fn own_tables() -> Vec<(Oid, String)> {
    Sql::private().rows("SELECT name::regclass::oid, name FROM unnest($1) name", &[&OWN_TABLES.to_vec()])
}

/// The heap, then the indexes and long values. Leaves out what is below `least_bytes`; the heap only if all is.
pub fn of_table(table: Oid, least_bytes: i64) -> Vec<Part> {
    let mut parts = Vec::new();
    Sql::private().for_each(
        "SELECT p.oid, p.relkind::text, (CASE p.relkind WHEN 'i' THEN p.oid ELSE t.oid END)::regclass::text,
                t.oid::regclass::text, t.relname::text, t.relowner, t.relnamespace = $3::regnamespace,
                pg_relation_size(p.oid), p.relfilenode,
                (SELECT option_value::float8::int FROM pg_options_to_table(p.reloptions)
                 WHERE option_name = 'fillfactor'),
                t.reltuples::bigint
         FROM (SELECT * FROM pg_class
               WHERE oid = $1 AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
                 AND pg_total_relation_size($1) >= $2 OFFSET 0) t,
              unnest(ARRAY[t.oid, t.reltoastrelid] || ARRAY(
                  SELECT indexrelid FROM pg_index WHERE indrelid = t.oid AND indisvalid AND NOT indisexclusion)) id,
              LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) p
         WHERE (p.oid = t.oid OR pg_relation_size(p.oid) >= greatest($2, 1))
           AND (p.relkind <> 'i' OR p.relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
         ORDER BY p.oid <> t.oid, p.relkind <> 'i', p.oid",
        &[&table, &least_bytes, &OWN_SCHEMA],
        |(oid, kind, name, qualified_table, table_name, owner, is_ours, bytes, filenode, fill_factor, rows)| {
            let kind = match String::as_str(&kind) {
                "r" => Kind::Heap,
                "t" => Kind::Toast,
                _ => Kind::Index,
            };
            parts.push(Part {
                oid,
                kind,
                table,
                name,
                table_name,
                qualified_table,
                owner,
                is_ours,
                bytes,
                filenode,
                fill_factor,
                rows,
            });
        },
    );
    parts
}

/// A sentence on the names in `synapse_prune.reclaim_tables` that are not Synapse's tables.
pub fn unknown_tables(synapse: &Synapse) -> Option<String> {
    let unknown: Vec<_> = settings::reclaim_tables().into_iter().filter(|name| synapse.table(name).is_none()).collect();
    (!unknown.is_empty())
        .then(|| format!("synapse_prune.reclaim_tables names what is no table of Synapse's: {}.", unknown.join(", ")))
}

impl Part {
    /// What the engine sets aside when work on this part fails.
    pub fn item(&self) -> Item {
        Item::Table(self.qualified_table.clone())
    }

    /// Why the table must be left alone altogether.
    pub fn refusal(&self, synapse: &Synapse) -> Option<String> {
        if self.is_ours {
            return None;
        }
        synapse.require(&self.table_name).err().map(|refusal| refusal.sentence())
    }

    /// Why rewriting a row of this heap as it is would be unsafe or useless.
    pub fn obstacle(&self) -> Option<String> {
        if self.is_ours {
            return Some("they expire in time".into());
        }
        if self.kind == Kind::Toast {
            return Some("they are long values (TOAST), which only VACUUM FULL moves".into());
        }
        if !self.may_truncate() {
            return Some("vacuum_truncate is off".into());
        }
        moves::obstacle(self.table)
    }

    pub fn may_truncate(&self) -> bool {
        Sql::private().one(
            "SELECT coalesce((SELECT option_value FROM pg_options_to_table(reloptions)
                              WHERE option_name = 'vacuum_truncate'),
                             current_setting('vacuum_truncate', true), 'on')::boolean
             FROM pg_class WHERE oid = $1",
            &[&self.oid],
        )
    }

    /// The size of the whole table, with its indexes and long values.
    pub fn table_bytes(&self) -> i64 {
        Sql::private().one("SELECT coalesce(pg_total_relation_size($1), 0)", &[&self.table])
    }
}
