//! Starts and ends the management of a publication.

use super::publication::{Publication, check_isolation, check_kind_of, lock_as_owner, orphans, record_oid};
use super::store;
use crate::outcome::OrRaise;
use crate::pg::publishing::input;
use crate::pg::publishing::locks::Access;
use crate::pg::{Oid, Sql};

/// Returns how many of its tables have no shape.
pub fn manage(name: &str, narrow_columns: bool, max_filters: i32) -> i64 {
    check_isolation().or_raise();
    let (sql, oid) = (Sql::as_extension_owner(), lock_as_owner(name, Access::Exclusive));
    check_kind_of(oid, name).or_raise();
    let id = Publication::find(oid).map_or_else(|| allocate_id(name, oid), |publication| publication.id);
    sql.execute(
        "INSERT INTO synapse_prune.publications VALUES ($1, $2, $3, $4)
         ON CONFLICT (id) DO UPDATE SET narrow_columns = $3, max_filters = $4, restored_by = NULL",
        &[&id, &name, &narrow_columns, &max_filters],
    );
    record_oid(id, oid, name);
    sql.one(
        "SELECT count(*) FROM pg_publication_rel WHERE prpubid = $2
         AND NOT EXISTS (SELECT FROM synapse_prune.shapes WHERE publication = $1 AND relation = prrelid)",
        &[&id, &oid],
    )
}

/// Forgets earlier publications of this name, and returns a free id. Counting up from the OID keeps two calls apart.
fn allocate_id(name: &str, oid: Oid) -> i64 {
    forget_orphans_named(name);
    let is_free = |id: &i64| {
        Sql::as_extension_owner().one("SELECT NOT EXISTS (SELECT FROM synapse_prune.publications WHERE id = $1)", &[id])
    };
    let id = (i64::from(oid.to_u32())..i64::MAX).find(is_free).expect("some id is free");
    store::forget(id);
    id
}

/// Leaves the publication as it stands. Returns how many shapes it had.
pub fn unmanage(name: &str) -> i64 {
    check_isolation().or_raise();
    let is_orphan = input::publication_named(name).is_none() && orphans().iter().any(|orphan| orphan.name == name);
    let managed = if is_orphan { None } else { Publication::find(lock_as_owner(name, Access::Exclusive)) };
    managed.map_or(0, |publication| store::forget(publication.id)) + forget_orphans_named(name)
}

fn forget_orphans_named(name: &str) -> i64 {
    orphans().iter().filter(|orphan| orphan.name == name).map(|orphan| store::forget(orphan.id)).sum()
}
