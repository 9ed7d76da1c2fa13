//! The calls that change shapes. They widen the publication in the caller's transaction, and never narrow it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::publication::{MAX_FILTERS, Publication, check_isolation, lock_timeout};
use super::shape::{self, Request, Shape};
use super::store;
use super::subset::Subset;
use super::table::Table;
use crate::outcome::OrRaise;
use crate::pg::publishing::locks::{self, Access};
use crate::pg::report::{Code, bad_argument, fail};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Oid, hooks, lock_wait};

/// For all the tables of one call. Short, because new writers queue behind us meanwhile.
const WRITERS_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Synced {
    pub added: i64,
    pub removed: i64,
    pub tables_widened: i64,
}

/// A table of which too little is published.
struct Shortfall<'a> {
    table: &'a Table<'a>,
    needed: Subset,
    /// It had readers before this call, though it is not in the publication.
    has_gap: bool,
}

/// What to publish of a table whose definition is locked.
struct Change<'a> {
    table: Table<'a>,
    is_member: bool,
    subset: Subset,
    has_gap: bool,
}

/// Returns whether the publication was widened.
pub fn add(publication: &str, request: &Request) -> bool {
    request.check_sizes();
    let publication = open(publication, Access::Shared);
    let table = load(&publication, request.table);
    let shape = check_shapes(&table, &[request]).pop().expect("a shape for each request");
    if hooks::guard("membership_lock") {
        locks::membership(publication.oid, request.table, Access::Shared, lock_timeout());
    }
    let published = table.published();
    let has_gap = published.is_none() && store::has_shapes(publication.id, request.table);
    store::put(publication.id, &shape);
    restart_linger(&table);
    if published.is_some_and(|published| published.subset.includes(&shape.subset)) {
        return false;
    }
    widen(&publication, &[Shortfall { table: &table, needed: shape.subset, has_gap }]) > 0
}

pub fn remove(publication: &str, id: &str) -> bool {
    shape::check_id(id);
    store::remove(Publication::open(publication, Access::Shared).id, id)
}

pub fn sync(publication: &str, requests: &[Request]) -> Synced {
    let (mut ids, mut by_table) = (FxHashSet::default(), BTreeMap::<u32, Vec<_>>::new());
    for request in requests {
        request.check_sizes();
        if !ids.insert(request.id) {
            bad_argument(format!("shape \"{}\" is given twice", request.id), "Give each shape an id of its own.");
        }
        by_table.entry(request.table.to_u32()).or_default().push(request);
    }
    let publication = open(publication, Access::Exclusive);
    let tables: Vec<_> = by_table.keys().map(|oid| load(&publication, Oid::from(*oid))).collect();
    let (mut shapes, mut needs) = (Vec::with_capacity(requests.len()), Vec::new());
    for (table, requests) in tables.iter().zip(by_table.values()) {
        let (checked, mut needed) = (check_shapes(table, requests), Subset::nothing());
        for shape in &checked {
            needed.extend(&shape.subset);
            needed.terms.take_if(|terms| terms.len() > MAX_FILTERS as usize);
        }
        needs.push((table, needed));
        shapes.extend(checked);
    }
    let replaced = store::replace_all(publication.id, &shapes);
    let mut shortfalls = Vec::new();
    for (table, needed) in needs {
        restart_linger(table);
        let published = table.published();
        let has_gap = published.is_none() && replaced.still_read.contains(&table.relation.oid);
        if !published.is_some_and(|published| published.subset.includes(&needed)) {
            shortfalls.push(Shortfall { table, needed, has_gap });
        }
    }
    // Last, so that writers do not wait for the rest.
    let tables_widened = if shortfalls.is_empty() { 0 } else { widen(&publication, &shortfalls) };
    Synced { added: replaced.added, removed: replaced.removed, tables_widened }
}

fn open(name: &str, access: Access) -> Publication {
    check_isolation().or_raise();
    let publication = Publication::open(name, access);
    publication.check_kind().or_raise();
    publication
}

fn load(publication: &Publication, oid: Oid) -> Table<'_> {
    lock_wait::up_to(lock_timeout(), || Table::load(publication, oid)).unwrap_or_else(|| no_table(oid))
}

/// Reading a filter opens the table again, which may wait for DDL.
fn check_shapes<'a>(table: &'a Table, requests: &[&'a Request<'a>]) -> Vec<Shape<'a>> {
    lock_wait::up_to(lock_timeout(), || shape::check(table, requests))
}

fn no_table(oid: Oid) -> ! {
    fail(Code::ERRCODE_UNDEFINED_TABLE, format!("there is no table with OID {}", oid.to_u32()), "Give a table's name.")
}

/// A shape that comes and goes between two runs of the task still starts the linger anew.
fn restart_linger(table: &Table) {
    let history = table.history();
    if history.lingering().is_some_and(|(_, is_unused)| is_unused) {
        history.end_linger();
    }
}

/// Widens from what is published, not from the shapes, because others' uncommitted shapes rely on it too.
fn widen(publication: &Publication, shortfalls: &[Shortfall]) -> i64 {
    explaining_timeouts(&format!("publication {}", publication.quoted()), || {
        locks::definition(publication.oid, lock_timeout());
    });
    let mut changes = Vec::new();
    for Shortfall { table, needed, has_gap } in shortfalls {
        // First, since not every role should be able to lock the table.
        table.check_owner().unwrap_or_else(|refusal| {
            fail(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, refusal.cause, refusal.remedy);
        });
        let locked = explaining_timeouts(&table.relation.name, || table.lock_definition(lock_timeout()));
        let table = locked.unwrap_or_else(|| no_table(table.relation.oid));
        table.check_kind().and_then(|()| table.check_identity()).or_raise();
        let mut wanted = if *has_gap { Subset::default() } else { needed.clone() };
        let published = table.published().map(|published| published.subset);
        if published.as_ref().is_some_and(|published| published.includes(needed)) {
            continue;
        }
        if let Some(published) = &published {
            wanted.extend(published);
        }
        let (subset, _) = table.safe_superset(&wanted);
        changes.push(Change { table, is_member: published.is_some(), subset, has_gap: *has_gap });
    }
    let deadline = Instant::now() + locks::session_timeout().unwrap_or(WRITERS_TIMEOUT);
    for Change { table, .. } in &changes {
        explaining_timeouts(&table.relation.name, || table.lock_out_writers(deadline));
    }
    for Change { table, is_member, subset, has_gap } in &changes {
        table.publish(*is_member, Some(subset));
        if *has_gap {
            table.history().close_gap();
        }
    }
    changes.len() as i64
}

fn explaining_timeouts<T>(what: &str, lock: impl FnOnce() -> T) -> T {
    transaction::catching(lock).unwrap_or_else(|error| match error.code {
        Code::ERRCODE_LOCK_NOT_AVAILABLE | Code::ERRCODE_T_R_DEADLOCK_DETECTED => Caught {
            code: Code::ERRCODE_LOCK_NOT_AVAILABLE,
            message: format!("could not widen the publication: another transaction is using {what}"),
            detail: Some("Changes that it has made so far would never be sent, so it has to end first.".into()),
            hint: Some("Try again, or set lock_timeout to wait longer. Other writers may wait as long.".into()),
        }
        .raise(),
        _ => error.raise(),
    })
}
