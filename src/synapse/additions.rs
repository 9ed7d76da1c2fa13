//! A table's columns, keys, triggers, rules and constraints, whether Synapse or an administrator added them. The tasks,
//! undo and `prune_check()` all read them through this module.

use super::Table;
use crate::pg::{Oid, Sql};

/// `pg_trigger.tgtype`.
const ON_INSERT: i32 = 1 << 2;
const ON_UPDATE: i32 = 1 << 4;

/// Names are quoted where SQL needs it.
#[derive(Default)]
pub struct Additions {
    /// Columns whose values are lost if a row is deleted and inserted again without them: all but those that are
    /// generated, or filled by a sequence or a function.
    pub data_columns: Vec<String>,
    /// Triggers, other than those of keys, and rules. Each with its kind, as `trigger audit`.
    pub on_insert: Vec<String>,
    /// NOT VALID constraints, which existing rows may violate.
    pub not_valid: Vec<String>,
    /// The columns of other tables that have a foreign key to this one, as `table.column`.
    pub referring_columns: Vec<String>,
    /// Constraints that a write here may check only at commit, with their schemas, and whether they do so by default.
    pub deferrable: Vec<(String, bool)>,
}

impl Table {
    pub fn additions(&self) -> Additions {
        Additions::of(&[self.oid])
    }
}

impl Additions {
    pub(super) fn of(tables: &[Oid]) -> Self {
        let found: Vec<(String, String)> = Sql::as_extension_owner().rows(
            "SELECT kind, name FROM unnest($1) t(id), LATERAL (
                 SELECT 'data', quote_ident(attname) FROM pg_attribute
                 WHERE attrelid = t.id AND attnum > 0 AND NOT attisdropped AND attidentity = ''
                   AND attgenerated = '' AND NOT EXISTS (
                        SELECT FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)
                          AND pg_get_expr(adbin, adrelid) ~ '^([a-z_.]+[(]|[(]+[a-z_.]+[(]|CURRENT_|LOCAL)' OFFSET 0)
               UNION ALL
                 SELECT 'insert', format('trigger %I', tgname) FROM pg_trigger
                 WHERE tgrelid = t.id AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & $2 <> 0
               UNION ALL
                 SELECT 'insert', format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = t.id AND ev_type = '3'
               UNION ALL
                 SELECT 'not valid', quote_ident(conname) FROM pg_constraint WHERE conrelid = t.id AND NOT convalidated
               UNION ALL
                 SELECT DISTINCT 'referring', format('%I.%I', relname, attname)
                 FROM pg_trigger g JOIN pg_constraint k ON k.oid = tgconstraint JOIN pg_class c ON c.oid = conrelid
                 JOIN pg_attribute ON attrelid = conrelid AND attnum = conkey[1]
                 WHERE tgrelid = t.id AND confrelid = t.id
               UNION ALL
                 SELECT DISTINCT CASE WHEN condeferred THEN 'deferred' ELSE 'deferrable' END,
                        format('%s.%I', connamespace::regnamespace, conname)
                 FROM pg_trigger JOIN pg_constraint k ON k.oid = tgconstraint WHERE tgrelid = t.id AND condeferrable
             ) addition(kind, name)",
            &[&tables.to_vec(), &ON_INSERT],
        );
        let mut additions = Self::default();
        for (kind, name) in found {
            match kind.as_str() {
                "data" => additions.data_columns.push(name),
                "insert" => additions.on_insert.push(name),
                "not valid" => additions.not_valid.push(name),
                "referring" => additions.referring_columns.push(name),
                _ => additions.deferrable.push((name, kind == "deferred")),
            }
        }
        additions
    }

    /// Whether a row that is in the table now might be rejected if inserted again.
    pub fn may_refuse_old_rows(&self) -> bool {
        !self.on_insert.is_empty() || !self.not_valid.is_empty()
    }
}

/// What an UPDATE fires or evaluates, whichever values it writes. Each name is one example, quoted where SQL needs it.
pub struct UpdateEffects {
    /// Triggers, those of keys included, or rules.
    pub has_triggers: bool,
    /// One of them that is enabled with ALWAYS or REPLICA, as `trigger audit`.
    pub fires_on_replica: Option<String>,
    pub generated_column: Option<String>,
    pub publication: Option<String>,
    /// A check constraint or index that evaluates anything but immutable built-in functions, as `index by_name`.
    pub calls_user_code: Option<String>,
}

impl UpdateEffects {
    pub fn of(table: Oid) -> Self {
        /// `FirstNormalObjectId`: lower OIDs are built in.
        const FIRST_USER_OID: i64 = 16384;
        let (has_triggers, fires_on_replica, generated_column, publication, calls_user_code) =
            Sql::as_extension_owner().one(
                r"WITH triggers(name, enabled) AS (
                  SELECT format('trigger %I', tgname), tgenabled FROM pg_trigger
                  WHERE tgrelid = $1 AND tgenabled <> 'D' AND tgtype & $2 <> 0
                UNION ALL
                  SELECT format('rule %I', rulename), ev_enabled FROM pg_rewrite
                  WHERE ev_class = $1 AND ev_enabled <> 'D' AND ev_type = '2'),
              expressions(name, tree) AS (
                  SELECT format('constraint %I', conname), conbin::text FROM pg_constraint
                  WHERE conrelid = $1 AND contype = 'c'
                UNION ALL
                  SELECT format('index %s', indexrelid::regclass), concat(indexprs, indpred) FROM pg_index
                  WHERE indrelid = $1)
              SELECT EXISTS (SELECT FROM triggers),
                     (SELECT min(name) FROM triggers WHERE enabled <> 'O'),
                     (SELECT min(quote_ident(attname)) FROM pg_attribute WHERE attrelid = $1 AND attgenerated = 's'),
                     (SELECT min(quote_ident(pubname)) FROM pg_publication
                      WHERE pubupdate AND EXISTS (
                          SELECT FROM pg_get_publication_tables(pubname::text) t WHERE t.relid = $1 OFFSET 0)),
                     (SELECT min(name) FROM expressions
                      WHERE tree ~ '\{(COERCETODOMAIN|COERCEVIAIO|ROWCOMPARE)' OR EXISTS (
                          SELECT FROM regexp_matches(tree, 'funcid (\d+)', 'g') called
                          WHERE called[1]::bigint >= $3
                             OR (SELECT provolatile FROM pg_proc WHERE oid = called[1]::oid) <> 'i'))",
                &[&table, &ON_UPDATE, &FIRST_USER_OID],
            );
        Self { has_triggers, fires_on_replica, generated_column, publication, calls_user_code }
    }
}
