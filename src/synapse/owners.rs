//! Tables that belong to another role than the rest of Synapse's, and how to fix that without locking anybody out.
//!
//! The catalogue does not say which role Synapse connects as. We work as the owner of `applied_schema_deltas`, but after
//! a restore by hand that can be a superuser, while Synapse's role has grants and owns only its newest tables.

use super::Synapse;
use crate::outcome::{Outcome, reasons};
use crate::pg::{Oid, Sql, server};

impl Synapse {
    /// The tables in Synapse's schema that its role writes to, but may not vacuum or reindex.
    pub fn unowned_tables(&self) -> Vec<(Oid, String)> {
        Sql::as_extension_owner().planned_freely().rows(
            "SELECT oid, relname::text FROM pg_class
             WHERE relnamespace = $1 AND relkind = 'r' AND NOT pg_has_role($2, relowner, 'USAGE')
               AND has_table_privilege($2, oid, 'SELECT') AND has_table_privilege($2, oid, 'INSERT')
             ORDER BY relname",
            &[&self.namespace, &self.owner],
        )
    }

    /// Whether Synapse's role has an owner's rights to this table of its schema.
    pub fn check_owns(&self, table: Oid) -> Result<(), Outcome> {
        let query = "SELECT relowner FROM pg_class WHERE oid = $1 AND NOT pg_has_role($2, relowner, 'USAGE')";
        let owner = Sql::as_extension_owner().optional(query, &[&table, &self.owner]);
        owner.map_or(Ok(()), |owner| Err(self.foreign_owner(table, owner)))
    }

    pub(super) fn foreign_owner(&self, table: Oid, owner: Oid) -> Outcome {
        let (name, ours_is_superuser, may_be_synapse, has_code): (String, bool, bool, bool) =
            Sql::as_extension_owner().planned_freely().one(
                "SELECT $1::regclass::text, (SELECT rolsuper FROM pg_roles WHERE oid = $3),
                        has_table_privilege($2, $4, 'INSERT') IS TRUE,
                        EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1) OR EXISTS (
                            SELECT FROM pg_depend code
                            WHERE refclassid = ANY ('{pg_proc, pg_operator, pg_type}'::regclass[])
                              AND (objid = $1 OR (classid, objid) IN (
                                       SELECT classid, objid FROM pg_depend WHERE refobjid = $1)))",
                &[&table, &owner, &self.owner, &self.table_id("applied_schema_deltas")],
            );
        let (theirs, ours) = (server::role_name(owner), server::role_name(self.owner));
        let remedy = if server::has_rights_of(owner, self.owner) {
            format!("As a superuser, run ALTER TABLE {name} OWNER TO {ours}.")
        } else if may_be_synapse && ours_is_superuser {
            // By ids, which need no quoting. A superuser loses nothing, and the other role gets no new rows to write.
            let [schema, from, to] = [self.namespace, self.owner, owner].map(u32::from);
            format!(
                "To give {theirs} the tables that it writes to, stop Synapse and as a superuser run \
                 DO $$ DECLARE t regclass; BEGIN SET LOCAL search_path = pg_catalog; \
                 FOR t IN SELECT oid FROM pg_class WHERE relnamespace = {schema} AND relowner = {from} \
                 AND relkind IN ('r', 'S') AND has_table_privilege({to}::oid, oid, 'UPDATE') ORDER BY relkind DESC \
                 LOOP EXECUTE format('ALTER TABLE %s OWNER TO %s', t, {to}::regrole); END LOOP; END $$."
            )
        } else if may_be_synapse {
            "Give all of Synapse's tables to the role that homeserver.yaml names.".into()
        } else if has_code {
            format!("Its triggers, rules or functions would run as {ours}. Take them off, or drop the table.")
        } else {
            format!(
                "As a superuser, run ALTER TABLE {name} OWNER TO {ours}; \
                 GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {theirs}."
            )
        };
        reasons::foreign_owner(name, theirs, ours, remedy)
    }
}
