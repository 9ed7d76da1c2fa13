//! The DDL, and the locks on tables that go with it.

use std::time::{Duration, Instant};

use super::subset::Subset;
use super::table::Table;
use crate::pg::publishing::{self, locks};
use crate::pg::report::{Code, fail};
use crate::pg::{hooks, quote_identifier};

impl Table<'_> {
    /// Keeps names, columns and replica identities from changing, and reloads the table.
    pub fn lock_definition(&self, lock_timeout: Duration) -> Option<Self> {
        for relation in self.tree() {
            locks::table_definition(relation.oid, lock_timeout);
        }
        Self::load(self.publication, self.relation.oid)
    }

    /// A change is judged by the publication as it stood when the change was written. So before widening, wait for the
    /// writers in progress, and keep new ones out until we commit.
    pub fn lock_out_writers(&self, deadline: Instant) {
        if !hooks::guard("barrier") {
            return;
        }
        for relation in self.tree() {
            locks::table_writers(relation.oid, deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// `subset` must come from [`Table::safe_superset`] of a locked table; `None` drops the table from the publication.
    /// SET TABLE would lock every other table of the publication, whereas DROP and ADD touch one and leave no gap.
    pub fn publish(&self, is_member: bool, subset: Option<&Subset>) {
        let (sql, publication, table) = (self.publication.as_owner(), self.publication.quoted(), &self.relation.name);
        if is_member {
            sql.execute(&format!("ALTER PUBLICATION {publication} DROP TABLE ONLY {table}"), &[]);
        }
        if let Some(subset) = subset {
            let mut statement = format!("ALTER PUBLICATION {publication} ADD TABLE ONLY {table}");
            if let Some(columns) = &subset.columns {
                let names: Vec<_> = columns.iter().map(|name| quote_identifier(name)).collect();
                statement += &format!(" ({})", names.join(", "));
            }
            if let Some(filter) = subset.filter() {
                statement += &format!(" WHERE ({filter})");
            }
            publishing::in_canonical_form(|| sql.execute(&statement, &[]));
        }
        // DDL goes by names, and no lock of ours keeps a schema from being renamed.
        if self.published().is_some() != subset.is_some() {
            let message = format!("{table} or publication {publication} was renamed meanwhile");
            fail(Code::ERRCODE_T_R_SERIALIZATION_FAILURE, message, "Try again.");
        }
    }
}
