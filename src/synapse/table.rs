//! What the catalogue says of one of Synapse's tables, and whether we may rely on it.

use super::Synapse;
use crate::outcome::{Outcome, reasons};
use crate::pg::{Oid, Sql, quote_identifier};

pub struct Table {
    pub oid: Oid,
    /// With its schema, and quoted: for messages.
    pub name: String,
    columns: Vec<String>,
    /// The key columns of each valid, non-partial, ascending B-tree index, with commas between.
    indexes: Vec<String>,
    /// Its owner lacks the rights of Synapse's role, yet its triggers and index expressions would run with them.
    foreign_owner: Option<Outcome>,
    row_security: bool,
    has_children: bool,
    subscribed: bool,
    catalogue: Sql,
}

impl Synapse {
    /// `None` if this version of Synapse has no such table. Call [`Table::readable`] before any statement on it.
    pub fn table(&self, name: &str) -> Option<Table> {
        let (oid, owner, is_foreign, row_security, has_children, subscribed, columns, indexes): (
            _,
            Oid,
            bool,
            _,
            _,
            _,
            _,
            _,
        ) = self.catalogue.optional(
            "SELECT c.oid, c.relowner,
                        NOT pg_has_role(c.relowner, $3, 'USAGE'),
                        c.relrowsecurity,
                        EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid OFFSET 0),
                        EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = c.oid OFFSET 0),
                        ARRAY(SELECT attname::text FROM pg_attribute
                              WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
                        ARRAY(SELECT (SELECT string_agg(coalesce(a.attname, '?'), ',' ORDER BY n)
                                      FROM generate_series(0, i.indnkeyatts - 1) n
                                      LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[n])
                              FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
                              WHERE i.indrelid = c.oid AND i.indisvalid AND i.indpred IS NULL AND i.indoption[0] & 1 = 0
                                AND x.relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
                 FROM pg_class c WHERE c.relname = $1::name AND c.relnamespace = $2 AND c.relkind = 'r'",
            &[&name, &self.namespace, &self.owner],
        )?;
        let foreign_owner = (is_foreign && !self.is_remote()).then(|| self.foreign_owner(oid, owner));
        Some(Table {
            oid,
            name: self.qualified(name),
            columns,
            indexes,
            foreign_owner,
            row_security,
            has_children,
            subscribed,
            catalogue: self.catalogue.clone(),
        })
    }

    /// A table that must be there, and readable.
    pub fn require(&self, name: &str) -> Result<Table, Outcome> {
        let table = self.table(name).ok_or_else(|| reasons::missing_table(self.qualified(name)))?;
        table.readable()?;
        Ok(table)
    }
}

impl Table {
    /// An expression for the bytes of a row, with its header and line pointer. It detoasts nothing.
    pub(super) fn row_width(&self) -> String {
        let width = |column: &String| format!(" + coalesce(pg_column_size({}), 0)", quote_identifier(column));
        format!("28{}", self.columns.iter().map(width).collect::<String>())
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column == name)
    }

    /// Whether a usable index leads with these columns. Names of indexes differ between servers.
    pub fn has_index(&self, columns: &[&str]) -> bool {
        self.indexes.iter().any(|index| index.split(',').take(columns.len()).eq(columns.iter().copied()))
    }

    pub fn require_index(&self, columns: &[&str]) -> Result<(), Outcome> {
        if self.has_index(columns) {
            return Ok(());
        }
        let (name, columns) = (&self.name, columns.join(", "));
        Err(reasons::missing_index(name, columns))
    }

    /// Whether it is safe to read, and a read returns all of its rows.
    pub fn readable(&self) -> Result<(), Outcome> {
        let name = &self.name;
        if let Some(refusal) = &self.foreign_owner {
            Err(refusal.clone())
        } else if self.row_security {
            Err(reasons::row_security(name))
        } else if self.has_children {
            Err(reasons::inheritance(name))
        } else if self.subscribed {
            Err(reasons::subscriber(name))
        } else {
            Ok(())
        }
    }

    /// Whether a DELETE or UPDATE can work: under a publication it needs a replica identity.
    pub fn writable(&self) -> Result<(), Outcome> {
        let publication: Option<String> = Sql::as_extension_owner().optional(
            "SELECT p.pubname::text FROM pg_publication p, pg_class c
             WHERE c.oid = $1 AND (p.pubdelete OR p.pubupdate)
               AND c.relreplident <> 'f' AND pg_get_replica_identity_index(c.oid) IS NULL
               AND EXISTS (SELECT FROM pg_get_publication_tables(p.pubname::text) t WHERE t.relid = c.oid OFFSET 0)",
            &[&self.oid],
        );
        let name = &self.name;
        publication.map_or(Ok(()), |publication| Err(reasons::published_without_key(publication, name)))
    }

    pub fn blocks(&self) -> i64 {
        self.catalogue.one("SELECT pg_relation_size($1) / current_setting('block_size')::int", &[&self.oid])
    }

    /// With its indexes and TOAST table.
    pub fn total_bytes(&self) -> i64 {
        Sql::as_extension_owner().one("SELECT pg_total_relation_size($1)", &[&self.oid])
    }
}
