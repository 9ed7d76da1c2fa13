//! A table in a publication: what is published of it, and what can be without breaking writes or the slot.
//!
//! PostgreSQL accepts a table, a filter or a column list that does not suit the replica identity, and then fails every
//! UPDATE and DELETE. So the checks are ours to make, before altering.

use std::collections::BTreeSet;

use super::history::TableHistory;
use super::publication::Publication;
use super::subset::Subset;
use crate::outcome::{Outcome, reasons};
use crate::pg::publishing::{self, Column, Generated, Identity, Relation, SERVER_MAJOR};
use crate::pg::{Oid, Sql, hooks, quote_identifier, server};

pub struct Table<'a> {
    pub publication: &'a Publication,
    pub relation: Relation,
    /// At every level below it.
    pub partitions: Vec<Relation>,
}

pub struct Published {
    pub subset: Subset,
    filter_columns: BTreeSet<i16>,
}

impl<'a> Table<'a> {
    pub fn load(publication: &'a Publication, oid: Oid) -> Option<Self> {
        let relation = Relation::describe(oid)?;
        let below = "WITH RECURSIVE tree (oid) AS (
                         SELECT $1 UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid)
                     SELECT oid FROM tree WHERE oid <> $1";
        let partitions =
            if relation.is_partitioned { Sql::as_extension_owner().rows(below, &[&oid]) } else { Vec::new() };
        Some(Self {
            publication,
            relation,
            partitions: partitions.into_iter().filter_map(Relation::describe).collect(),
        })
    }

    pub fn history(&self) -> TableHistory {
        TableHistory { publication: self.publication.id, table: self.relation.oid }
    }

    /// The table and its partitions, from the top down.
    pub fn tree(&self) -> impl Iterator<Item = &Relation> {
        std::iter::once(&self.relation).chain(&self.partitions)
    }

    /// Those whose replica identity an UPDATE or DELETE would be checked against.
    fn identity_checked(&self) -> impl Iterator<Item = &Relation> {
        let applies = self.publication.needs_identity && hooks::guard("replica_identity");
        self.tree().filter(move |relation| applies && relation.is_publishable && !relation.is_partitioned)
    }

    pub fn published(&self) -> Option<Published> {
        let (numbers, tree) = publishing::membership(self.relation.oid, self.publication.oid)?;
        let names = |numbers| self.relation.numbered(&numbers).map(|column| column.name.clone()).collect();
        let columns = numbers.map(BTreeSet::from_iter).map(names);
        let inspect = |tree| self.publication.as_owner().in_frame(|| publishing::inspect_published_filter(tree));
        let (terms, filter_columns) =
            tree.map(inspect).map(|filter| (filter.terms, filter.columns)).unwrap_or_default();
        Some(Published { subset: Subset { columns, terms }, filter_columns })
    }

    /// Whether a reader of the whole table gets this column.
    pub fn sends(&self, column: &Column) -> bool {
        column.generated == Generated::No
            || (column.generated == Generated::Stored && self.publication.sends_stored_generated)
    }

    pub fn check_kind(&self) -> Result<(), Outcome> {
        self.tree()
            .find(|relation| !relation.is_publishable)
            .map_or(Ok(()), |relation| Err(reasons::not_publishable(&relation.name)))
    }

    /// Whether writes still succeed when the whole table is published.
    pub fn check_identity(&self) -> Result<(), Outcome> {
        for relation in self.identity_checked() {
            let name = &relation.name;
            if matches!(relation.identity, Identity::Missing) {
                return Err(reasons::no_replica_identity(name));
            }
            let is_unsent = |column: &&Column| is_in_identity(relation, &column.name) && !self.sends(column);
            if let Some(column) = relation.columns.iter().find(is_unsent).filter(|_| SERVER_MAJOR >= 18) {
                return Err(reasons::generated_identity(name, quote_identifier(&column.name)));
            }
        }
        Ok(())
    }

    /// Adding a table, or changing its filter or columns, takes its owner's rights. Dropping it does not.
    pub fn check_owner(&self) -> Result<(), Outcome> {
        if server::has_rights_of(self.publication.owner, self.relation.owner) {
            return Ok(());
        }
        let (ours, theirs) = (server::role_name(self.publication.owner), server::role_name(self.relation.owner));
        Err(reasons::owners_differ(ours, theirs, &self.relation.name))
    }

    pub fn breaks_writes(&self, published: &Published) -> bool {
        let suits_list = |list: &BTreeSet<String>, relation: &Relation| match &relation.identity {
            Identity::Key(key) => key.is_subset(list),
            Identity::Missing | Identity::Full => false,
        };
        let suits = |relation: &Relation| {
            self.relation.numbered(&published.filter_columns).all(|column| is_in_identity(relation, &column.name))
                && published.subset.columns.as_ref().is_none_or(|list| suits_list(list, relation))
        };
        self.check_identity().is_err() || !self.identity_checked().all(suits)
    }

    /// The least that can be published and includes `wanted`, with a sentence for each place where it is more.
    pub fn safe_superset(&self, wanted: &Subset) -> (Subset, Vec<String>) {
        let (mut subset, mut notes) = (Subset::default(), Vec::new());
        if let Some(reason) = self.why_whole() {
            let was_asked = self.publication.narrow_columns || self.publication.max_filters > 0;
            notes.extend(was_asked.then(|| format!("Published whole: {reason}.")));
            return (subset, notes);
        }
        if let Some(columns) = wanted.columns.as_ref().filter(|_| self.publication.narrow_columns) {
            match self.safe_columns(columns) {
                Ok(columns) => subset.columns = Some(columns),
                Err(reason) => notes.push(format!("All columns are published: {reason}.")),
            }
        }
        if let Some(terms) = wanted.terms.as_ref().filter(|_| self.publication.max_filters > 0) {
            match self.safe_terms(terms) {
                Ok(terms) => subset.terms = terms,
                Err(reason) => notes.push(format!("All rows are published: {reason}.")),
            }
        }
        (subset, notes)
    }

    fn why_whole(&self) -> Option<&'static str> {
        let relation = &self.relation;
        let has_published_partition = || {
            let partitions: Vec<_> = self.partitions.iter().map(|partition| partition.oid).collect();
            Sql::as_extension_owner().one(
                "SELECT EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY ($1) AND prpubid = $2)",
                &[&partitions, &self.publication.oid],
            )
        };
        let passes_key_down = relation.has_default_identity && matches!(relation.identity, Identity::Key(_));
        if SERVER_MAJOR < 15 {
            Some("column lists and row filters need PostgreSQL 15")
        } else if relation.is_partition {
            Some("what is left out of a partition would also be lost to readers of its parent")
        } else if !relation.is_partitioned {
            None
        } else if !self.publication.via_root {
            Some("narrowing a partitioned table needs publish_via_partition_root")
        } else if self.publication.needs_identity && !passes_key_down {
            Some("its replica identity is not a primary key, so that of a new partition cannot be foreseen")
        } else if has_published_partition() {
            Some("one of its partitions is in the publication too")
        } else {
            None
        }
    }

    /// Also a partitioned table itself, whose replica identity future partitions will get.
    fn identities(&self) -> impl Iterator<Item = &Relation> {
        let root = Some(&self.relation).filter(|root| root.is_partitioned && self.publication.needs_identity);
        self.identity_checked().chain(root)
    }

    fn safe_columns(&self, wanted: &BTreeSet<String>) -> Result<BTreeSet<String>, String> {
        let mut columns = wanted.clone();
        for relation in self.identities() {
            let Identity::Key(key) = &relation.identity else {
                return Err(format!("{} has REPLICA IDENTITY FULL, under which a list breaks writes", relation.name));
            };
            columns.extend(key.iter().cloned());
        }
        match columns.iter().find(|name| !self.relation.column(name).is_some_and(|column| self.sends(column))) {
            Some(name) => Err(format!("column {} is needed, but is gone or generated", quote_identifier(name))),
            None if columns.is_empty() => Err("no shape names a column".into()),
            None => Ok(columns),
        }
    }

    /// No stored text reaches DDL: each term is parsed and judged again, and the server writes what is returned.
    fn safe_terms(&self, wanted: &BTreeSet<String>) -> Result<Option<BTreeSet<String>>, String> {
        if wanted.len() > self.publication.max_filters {
            return Err(format!("the shapes have more than {} different filters", self.publication.max_filters));
        }
        if !hooks::guard("filter_recheck") {
            return Ok(Some(wanted.clone()));
        }
        let texts: Vec<_> = wanted.iter().map(String::as_str).collect();
        let inspect = || publishing::inspect_filters(self.relation.oid, &texts);
        let filters = match publishing::in_canonical_form(|| self.publication.as_owner().in_frame(inspect)) {
            Ok(filters) => filters,
            Err((_, error)) if error.is_contention() => error.raise(),
            Err((_, error)) => return Err(format!("a filter is no longer valid ({})", error.message)),
        };
        let mut union = Subset::nothing();
        for filter in filters {
            if let Some(hazard) = filter.hazard {
                return Err(format!("a filter {hazard}"));
            }
            for column in self.relation.numbered(&filter.columns) {
                let name = quote_identifier(&column.name);
                if column.generated != Generated::No {
                    return Err(format!("a filter uses the generated column {name}"));
                }
                if let Some(relation) = self.identities().find(|relation| !is_in_identity(relation, &column.name)) {
                    return Err(format!(
                        "a filter uses {name}, which is not in the replica identity of {}, and would break writes",
                        relation.name
                    ));
                }
            }
            union.extend(&Subset { columns: None, terms: filter.terms });
        }
        Ok(union.terms)
    }
}

fn is_in_identity(relation: &Relation, column: &str) -> bool {
    match &relation.identity {
        Identity::Missing => false,
        Identity::Key(key) => key.contains(column),
        Identity::Full => true,
    }
}
