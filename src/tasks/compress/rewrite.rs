//! Executes one window's plan: lock, check again, write, verify.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::{Forest, Rewrite, Source, base_ids};
use super::tables::Tables;
use super::verify::ReadBack;
use crate::outcome::{Outcome, reasons};
use crate::pg::hooks;
use crate::pg::scan::Strength;
use crate::synapse::Synapse;
use crate::synapse::state_store::ascending;

pub enum Attempt {
    Written {
        /// A former parent is now garbage.
        left_garbage: bool,
    },
    /// Somebody is removing one of the groups, or has just done so. Nothing was written.
    Locked,
    /// The tables have changed since we read them. Nothing was written.
    Stale,
}

pub fn execute(
    tables: &Tables,
    forest: &mut Forest,
    rewrites: &[Rewrite],
    read_back: &mut ReadBack,
) -> Result<Attempt, Outcome> {
    let synapse = tables.synapse;
    let (ids, new_bases): (Vec<_>, Vec<_>) =
        rewrites.iter().map(|rewrite| rewrite.id).partition(|id| forest.groups.contains_key(id));
    let mut new_parents: BTreeSet<_> = rewrites.iter().filter_map(|rewrite| rewrite.parent).collect();
    new_parents.retain(|id| forest.groups.contains_key(id));
    let changed: Vec<_> = new_parents.union(&ids.iter().copied().collect()).copied().collect();
    let old_parents = ascending(ids.iter().filter_map(|id| forest.groups[id].parent));

    hooks::pause("compress_planned");
    // Synapse's writers take FOR KEY SHARE, which neither lock blocks. Its deleter and our sweep take FOR UPDATE.
    let mode = if hooks::guard("compress_weak_lock") { Strength::NoKeyUpdate } else { Strength::Update };
    if !(lock(synapse, &changed, mode) && lock(synapse, &old_parents, Strength::KeyShare)) {
        return Ok(Attempt::Locked);
    }
    if !(is_stored_as_read(synapse, forest, &changed) && are_live_and_unmarked(tables, &changed, rewrites)) {
        return Ok(Attempt::Stale);
    }

    if hooks::guard("write_base") {
        synapse.state().touch(Vec::from_iter(new_parents));
    }
    delete(tables, forest, &ids)?;
    if !new_bases.is_empty() {
        synapse.state().insert_bases(&tables.room.id, &new_bases);
    }
    insert(tables, forest, rewrites);
    if hooks::guard("compress_verify") {
        read_back.verify(tables, forest, &ids)?;
    }
    hooks::pause("compress_written");
    let unused: Vec<_> = old_parents.into_iter().filter(|id| !forest.groups[id].is_used).collect();
    let left_garbage = !unused.is_empty() && any_has_no_used_child(tables, forest, &unused);
    Ok(Attempt::Written { left_garbage })
}

/// Whether one of these groups, which no event uses, is left with no child that we know to be used.
fn any_has_no_used_child(tables: &Tables, forest: &Forest, ids: &[i64]) -> bool {
    let children = tables.synapse.state().view().children(ids);
    let is_live = |child: &i64| forest.groups.get(child).is_none_or(|group| group.is_used || base_ids::is_base(*child));
    ids.iter().any(|id| !children.get(id).is_some_and(|children| children.iter().any(is_live)))
}

fn lock(synapse: &Synapse, ids: &[i64], strength: Strength) -> bool {
    synapse.state().lock_groups(ids, strength) == ids || !hooks::guard("compress_lock")
}

/// We read a chain in several statements. If Synapse's deleter removed part of it in between, we computed a wrong
/// state, and would verify against that. The deleter always removes an edge. Our sweep need not, since it can miss a
/// late child and can be undone, but a group that was gone when we read it had no rows.
fn is_stored_as_read(synapse: &Synapse, forest: &Forest, ids: &[i64]) -> bool {
    let mut chains = BTreeSet::new();
    for &id in ids {
        forest.add_chain(id, &mut chains);
    }
    let read: Vec<_> = chains.iter().filter_map(|id| Some((*id, forest.groups[id].parent?))).collect();
    let empty: Vec<_> = chains.iter().copied().filter(|id| forest.groups[id].rows.is_empty()).collect();
    let view = synapse.state().view();
    let are_empty = empty.is_empty() || (view.existing(&empty) == empty && view.having_rows(&empty).is_empty());
    let mut stored = view.edges(&Vec::from_iter(chains));
    // Until one of its background updates has run, Synapse can have an edge twice.
    stored.dedup();
    (read == stored || !hooks::guard("compress_edge_check")) && (are_empty || !hooks::guard("compress_empty_check"))
}

fn are_live_and_unmarked(tables: &Tables, changed: &[i64], rewrites: &[Rewrite]) -> bool {
    let used_descendants: Vec<_> = rewrites.iter().flat_map(|rewrite| &rewrite.used_descendants).copied().collect();
    let headers: BTreeMap<_, _> =
        tables.headers(&tables.in_room(&[changed, &used_descendants].concat())).into_iter().collect();
    let is_as_planned = changed.iter().all(|id| headers.get(id).is_some_and(|group| !group.is_marked))
        && used_descendants.iter().all(|id| headers.get(id).is_some_and(|group| group.is_used));
    is_as_planned || !hooks::guard("compress_live_check")
}

/// Removes the groups' rows and edges, and makes sure that those are the ones that we read.
fn delete(tables: &Tables, forest: &Forest, ids: &[i64]) -> Result<(), Outcome> {
    let mut cleared = tables.synapse.state().clear(ids);
    let groups = ids.iter().map(|&id| (id, &forest.groups[&id]));
    let read_rows = groups.clone().map(|(id, group)| (id, group.rows.len())).filter(|&(_, rows)| rows > 0);
    let read_edges = groups.filter_map(|(id, group)| Some((id, group.parent?)));
    cleared.edges.dedup();
    let is_as_read = cleared.deleted_all && read_rows.eq(cleared.rows) && read_edges.eq(cleared.edges);
    if is_as_read || !hooks::guard("returning_check") {
        return Ok(());
    }
    Err(reasons::room_busy(&tables.room.id, "another transaction changed rows that were being replaced")
        .about(tables.item()))
}

fn insert(tables: &Tables, forest: &Forest, rewrites: &[Rewrite]) {
    let state = tables.synapse.state();
    state.insert_edges(rewrites.iter().filter_map(|rewrite| Some((rewrite.id, rewrite.parent?))));
    let rows = rewrites.iter().flat_map(|rewrite| rewrite.rows.iter().map(|&entry| (rewrite.id, forest.text(entry))));
    state.insert_rows(tables.room.id.as_bytes(), rows);
}
