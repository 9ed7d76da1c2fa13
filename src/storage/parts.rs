//! The files of a table, and what may be done to shrink each.

use crate::outcome::Item;
use crate::pg::{Oid, Sql};
use crate::synapse::{Synapse, moves};

const OWN_SCHEMA: &str = "synapse_prune";
/// Their rows all expire, so in time vacuum alone empties them.
const OWN_TABLES: [&str; 2] = ["synapse_prune.ledger", "synapse_prune.quarantine"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Heap,
    Toast,
    /// A valid one, of the heap or of its TOAST table.
    Index,
}

/// A table's rows, its long values, or one of its indexes.
#[derive(Clone)]
pub struct Part {
    pub oid: Oid,
    pub kind: Kind,
    pub table: Oid,
    /// For an index, the heap or TOAST table that it leads to.
    pub heap: Oid,
    /// An index that is no B-tree, so that we cannot read its pages.
    pub is_opaque: bool,
    /// With its schema, and quoted. For long values, the table's.
    pub name: String,
    pub table_name: String,
    pub qualified_table: String,
    /// Who vacuums or rebuilds it.
    pub owner: Oid,
    pub is_ours: bool,
    pub bytes: i64,
    pub filenode: Oid,
    pub fill_factor: Option<i32>,
    /// The table's rows, by the server's statistics.
    pub rows: i64,
}

/// Their names have the schema.
pub fn own_tables() -> Vec<(Oid, String)> {
    Sql::as_extension_owner().rows("SELECT name::regclass::oid, name FROM unnest($1) name", &[&OWN_TABLES.to_vec()])
}

/// The heap, then the indexes and long values. Leaves out what is below `least_bytes`; the heap only if all is.
pub fn of_table(table: Oid, least_bytes: i64) -> Vec<Part> {
    let sql = Sql::as_extension_owner();
    let found = sql.optional::<(String, String, bool, i64)>(
        "SELECT oid::regclass::text, relname::text, relnamespace = $3::regnamespace, reltuples::bigint FROM pg_class
         WHERE oid = $1 AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap') AND pg_total_relation_size($1) >= $2",
        &[&table, &least_bytes, &OWN_SCHEMA],
    );
    let Some((qualified_table, table_name, is_ours, rows)) = found else { return Vec::new() };
    let mut parts = Vec::new();
    sql.for_each(
        "SELECT p.oid, p.relkind::text, heap, (CASE p.relkind WHEN 'i' THEN p.oid ELSE $1 END)::regclass::text,
                p.relkind = 'i' AND p.relam <> (SELECT oid FROM pg_am WHERE amname = 'btree'),
                p.relowner, pg_relation_size(p.oid), p.relfilenode,
                (SELECT option_value::float8::int FROM pg_options_to_table(p.reloptions)
                 WHERE option_name = 'fillfactor')
         FROM unnest(ARRAY[$1, (SELECT reltoastrelid FROM pg_class WHERE oid = $1)]) heap,
              unnest(heap || ARRAY(SELECT indexrelid FROM pg_index
                                   WHERE indrelid = heap AND indisvalid AND NOT indisexclusion)) id,
              LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) p
         WHERE p.oid = $1 OR pg_relation_size(p.oid) >= greatest($2, 1)
         ORDER BY p.oid <> $1, heap <> $1, p.relkind = 'i', p.oid",
        &[&table, &least_bytes],
        |(oid, kind, heap, name, is_opaque, owner, bytes, filenode, fill_factor)| {
            let kind = match String::as_str(&kind) {
                "r" => Kind::Heap,
                "t" => Kind::Toast,
                _ => Kind::Index,
            };
            parts.push(Part {
                oid,
                kind,
                table,
                heap,
                is_opaque,
                name,
                table_name: table_name.clone(),
                qualified_table: qualified_table.clone(),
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

fn reindex_is_unsafe() -> bool {
    cfg!(feature = "pg14")
        && Sql::as_extension_owner().one("SELECT current_setting('server_version_num')::int < 140004", &[])
}

impl Part {
    /// What the engine sets aside when work on this part fails.
    pub fn item(&self) -> Item {
        Item::Table(self.qualified_table.clone())
    }

    /// Why it must be left alone altogether.
    pub fn refusal(&self, synapse: &Synapse) -> Option<String> {
        if self.is_ours {
            return None;
        }
        if self.kind == Kind::Index && reindex_is_unsafe() {
            return Some("Before PostgreSQL 14.4, a concurrent build can corrupt an index. Upgrade it.".into());
        }
        if self.is_opaque && self.is_of_an_extension() {
            return Some(format!("Index {} is of an extension's kind, which only REINDEX may rebuild.", self.name));
        }
        synapse
            .require(&self.table_name)
            .and_then(|_| synapse.check_owns(self.table))
            .err()
            .map(|refusal| refusal.sentence())
    }

    /// Such an index may keep data outside its file, which a rebuild swaps.
    fn is_of_an_extension(&self) -> bool {
        Sql::as_extension_owner().one(
            "SELECT EXISTS (SELECT FROM pg_class c JOIN pg_depend ON (classid, objid) = ('pg_am'::regclass, c.relam)
                            WHERE c.oid = $1 AND deptype = 'e')",
            &[&self.oid],
        )
    }

    /// Why moving rows or long values would be unsafe or useless.
    pub fn obstacle(&self) -> Option<String> {
        if self.is_ours {
            return Some("they expire in time".into());
        }
        if !self.may_truncate() {
            return Some("vacuum_truncate is off".into());
        }
        moves::obstacle(self.table, &self.table_name)
    }

    pub fn may_truncate(&self) -> bool {
        Sql::as_extension_owner().one(
            "SELECT bool_and(coalesce((SELECT option_value FROM pg_options_to_table(reloptions)
                                       WHERE option_name = 'vacuum_truncate'),
                                      current_setting('vacuum_truncate', true), 'on')::boolean) IS TRUE
             FROM pg_class WHERE oid IN ($1, $2)",
            &[&self.oid, &self.table],
        )
    }

    /// The size of the whole table, with its indexes and long values.
    pub fn table_bytes(&self) -> i64 {
        Sql::as_extension_owner().one("SELECT coalesce(pg_total_relation_size($1), 0)", &[&self.table])
    }
}
