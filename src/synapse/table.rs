//! What the catalogue says of one of Synapse's tables, and whether we may rely on it.

use super::{Refusal, Synapse};
use crate::pg::{Oid, Sql, server};

pub struct Table {
    pub oid: Oid,
    /// With its schema, and quoted: for messages.
    pub name: String,
    columns: Vec<String>,
    /// The key columns of each valid, whole, ascending B-tree index, with commas between.
    indexes: Vec<String>,
    /// A stranger owns it, whose triggers and index expressions would run with the rights of Synapse's role.
    foreign_owner: Option<(Oid, Oid)>,
    row_security: bool,
    has_children: bool,
    subscribed: bool,
}

impl Synapse {
    /// `None` if this version of Synapse has no such table. Call [`Table::readable`] before any statement on it.
    pub fn table(&self, name: &str) -> Option<Table> {
        let (oid, owner, escalates, row_security, has_children, subscribed, columns, indexes): (
            _,
            Oid,
            bool,
            _,
            _,
            _,
            _,
            _,
        ) = Sql::private().optional(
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
        let foreign_owner = escalates.then_some((owner, self.owner));
        Some(Table {
            oid,
            name: self.qualified(name),
            columns,
            indexes,
            foreign_owner,
            row_security,
            has_children,
            subscribed,
        })
    }

    /// A table that must be there, and readable.
    pub fn require(&self, name: &str) -> Result<Table, Refusal> {
        let table = self.table(name).ok_or_else(|| {
            Refusal::new(
                format!("Table {} is missing, or is not a plain table", self.qualified(name)),
                "Let any restore finish, and start Synapse once so that it completes its schema.",
            )
        })?;
        table.readable()?;
        Ok(table)
    }
}

impl Table {
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column == name)
    }

    /// Whether a usable index leads with these columns. Names of indexes differ between servers.
    pub fn has_index(&self, columns: &[&str]) -> bool {
        self.indexes.iter().any(|index| index.split(',').take(columns.len()).eq(columns.iter().copied()))
    }

    pub fn require_index(&self, columns: &[&str]) -> Result<(), Refusal> {
        if self.has_index(columns) {
            return Ok(());
        }
        let (name, columns) = (&self.name, columns.join(", "));
        Err(Refusal::new(
            format!("Table {name} has no valid index on ({columns})"),
            format!(
                "Let any restore and Synapse's background updates finish; failing that, \
                 CREATE INDEX CONCURRENTLY ON {name} ({columns})."
            ),
        ))
    }

    /// Whether what we read in it is the whole truth, and safe to read.
    pub fn readable(&self) -> Result<(), Refusal> {
        let name = &self.name;
        if let Some((owner, expected)) = self.foreign_owner {
            let (owner, expected) = (server::role_name(owner), server::role_name(expected));
            Err(Refusal::new(
                format!("Table {name} belongs to {owner}, but Synapse's other tables belong to {expected}"),
                "Give them all to Synapse's role with ALTER TABLE ... OWNER TO.",
            ))
        } else if self.row_security {
            Err(Refusal::new(
                format!("Row-level security on {name} could hide rows from us"),
                format!("Run ALTER TABLE {name} DISABLE ROW LEVEL SECURITY."),
            ))
        } else if self.has_children {
            Err(Refusal::new(
                format!("Other tables inherit from {name}"),
                "Detach them with ALTER TABLE ... NO INHERIT; Synapse's own tables have no children.",
            ))
        } else if self.subscribed {
            Err(Refusal::new(
                format!("Table {name} is filled by a logical subscription, so it may lag behind Synapse"),
                "Prune on the publisher, or drop the subscription once the move is complete.",
            ))
        } else {
            Ok(())
        }
    }

    /// Whether a DELETE or UPDATE can work: under a publication it needs a replica identity.
    pub fn writable(&self) -> Result<(), Refusal> {
        let publication: Option<String> = Sql::private().optional(
            "SELECT p.pubname::text FROM pg_publication p, pg_class c
             WHERE c.oid = $1 AND (p.pubdelete OR p.pubupdate)
               AND c.relreplident <> 'f' AND pg_get_replica_identity_index(c.oid) IS NULL
               AND EXISTS (SELECT FROM pg_get_publication_tables(p.pubname::text) t WHERE t.relid = c.oid OFFSET 0)",
            &[&self.oid],
        );
        let name = &self.name;
        publication.map_or(Ok(()), |publication| {
            Err(Refusal::new(
                format!("Publication {publication} has {name}, which has no replica identity and so takes no DELETE"),
                format!("Take the table out of the publication, or run ALTER TABLE {name} REPLICA IDENTITY FULL."),
            ))
        })
    }

    /// The length of the table's file, in blocks.
    pub fn blocks(&self) -> i64 {
        Sql::private().one("SELECT pg_relation_size($1) / current_setting('block_size')::int", &[&self.oid])
    }
}
