//! The files that `reclaim` looks after, and what may be done to each.

use crate::pg::{Oid, Sql, hooks, server};
use crate::settings;
use crate::synapse::{Synapse, state};
use crate::tasks::streams;

const OWN_SCHEMA: &str = "synapse_prune";
/// Their rows all expire, so in time vacuum alone empties them.
const OWN_TABLES: [&str; 2] = ["ledger", "quarantine"];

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

/// All that the task covers and that is large enough to matter. Each table comes before its indexes.
pub fn covered(synapse: &Synapse) -> Vec<Part> {
    let least = settings::RECLAIM_MIN_SIZE.get();
    let mut parts = of_tables(&synapse.schema, &table_names(), least);
    parts.extend(of_own_tables(least).into_iter().filter(|part| part.kind != Kind::Index));
    parts
}

pub fn of_own_tables(least_bytes: i64) -> Vec<Part> {
    of_tables(OWN_SCHEMA, &OWN_TABLES.map(str::to_owned), least_bytes)
}

/// Leaves out indexes below `least_bytes`, and tables that are below it with their indexes.
pub fn of_tables(schema: &str, tables: &[String], least_bytes: i64) -> Vec<Part> {
    let mut parts = Vec::new();
    Sql::private().for_each(
        "SELECT p.oid, p.relkind::text, t.oid,
                format('%I.%I', $1, CASE p.relkind WHEN 'i' THEN p.relname ELSE t.relname END), t.relname::text,
                t.relowner, pg_relation_size(p.oid), p.relfilenode,
                (SELECT option_value::float8::int FROM pg_options_to_table(p.reloptions)
                 WHERE option_name = 'fillfactor'),
                t.reltuples::bigint
         FROM (SELECT oid, relname, relowner, reltuples, reltoastrelid FROM pg_class
               WHERE relname = ANY ($2::name[]) AND relkind = 'r'
                 AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
                 AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1::name) OFFSET 0) t,
              unnest(ARRAY[t.oid, t.reltoastrelid] || ARRAY(
                  SELECT indexrelid FROM pg_index WHERE indrelid = t.oid AND indisvalid AND NOT indisexclusion)) id,
              LATERAL (SELECT * FROM pg_class WHERE oid = id OFFSET 0) p
         WHERE pg_total_relation_size(t.oid) >= $3
           AND (p.oid = t.oid OR pg_relation_size(p.oid) >= greatest($3, 1))
           AND (p.relkind <> 'i' OR p.relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
         ORDER BY t.relname, p.oid <> t.oid, p.relkind <> 'i', p.oid",
        &[&schema, &tables.to_vec(), &least_bytes],
        |(oid, kind, table, name, table_name, owner, bytes, filenode, fill_factor, rows)| {
            let kind = match String::as_str(&kind) {
                "r" => Kind::Heap,
                "t" => Kind::Toast,
                _ => Kind::Index,
            };
            let is_ours = schema == OWN_SCHEMA;
            parts.push(Part { oid, kind, table, name, table_name, owner, is_ours, bytes, filenode, fill_factor, rows });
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
    /// Why the table must be left alone altogether.
    pub fn refusal(&self, synapse: &Synapse) -> Option<String> {
        if self.is_ours {
            return None;
        }
        if !server::has_rights_of(synapse.owner, self.owner) {
            return Some(format!("Table {} does not belong to Synapse's role, so it is left alone.", self.table_name));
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
        if !hooks::guard("move_obstacles") {
            return None;
        }
        const ON_UPDATE: i32 = 1 << 4;
        let obstacle = Sql::private().optional(
            "  SELECT format('trigger %I would fire', tgname) FROM pg_trigger
               WHERE tgrelid = $1 AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & $2 <> 0
             UNION ALL
               SELECT format('rule %I would apply', rulename) FROM pg_rewrite WHERE ev_class = $1 AND ev_type = '2'
             UNION ALL
               SELECT format('column %I would be computed again', attname) FROM pg_attribute
               WHERE attrelid = $1 AND attgenerated = 's'
             UNION ALL
               SELECT format('old rows may break constraint %I, which is NOT VALID', conname) FROM pg_constraint
               WHERE conrelid = $1 AND NOT convalidated
             UNION ALL
               SELECT format('publication %I would send each move to its subscribers', pubname) FROM pg_publication
               WHERE pubupdate
                 AND EXISTS (SELECT FROM pg_get_publication_tables(pubname::text) t WHERE t.relid = $1 OFFSET 0)
             LIMIT 1",
            &[&self.oid, &ON_UPDATE],
        );
        obstacle.or_else(|| (!self.may_truncate()).then(|| "vacuum_truncate is off".into()))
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
