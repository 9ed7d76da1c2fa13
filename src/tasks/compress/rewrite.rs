//! Carries out one window's plan: lock, check again, write, verify.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::{Forest, Group, Rewrite, Source, checksums};
use super::tables::Tables;
use crate::outcome::{Outcome, reasons};
use crate::pg::scan::Strength;
use crate::pg::{Fields, hooks};
use crate::synapse::Synapse;
use crate::synapse::groups::{self, EDGES, GROUPS, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::{Keys, Lookup};

const ROWS_PER_INSERT: usize = 10_000;

pub enum Attempt {
    Written,
    /// Somebody is removing one of the groups, or has just done so. Nothing was written.
    Locked,
    /// The tables have changed since we read them. Nothing was written.
    Stale,
}

pub fn carry_out(tables: &Tables, forest: &mut Forest, rewrites: &[Rewrite]) -> Result<Attempt, Outcome> {
    let synapse = tables.synapse;
    let ids: Vec<_> = rewrites.iter().map(|rewrite| rewrite.id).collect();
    let bases: BTreeSet<_> = rewrites.iter().filter_map(|rewrite| rewrite.base).collect();
    let changed: Vec<_> = bases.union(&ids.iter().copied().collect()).copied().collect();
    let old_parents: BTreeSet<_> = ids.iter().filter_map(|id| forest.groups[id].parent).collect();

    hooks::pause("compress_planned");
    // Synapse's writers take FOR KEY SHARE, which passes both. Its deleter and our sweep take FOR UPDATE.
    let mode = if hooks::guard("compress_weak_lock") { Strength::NoKeyUpdate } else { Strength::Update };
    if !(lock(synapse, &changed, mode) && lock(synapse, &Vec::from_iter(old_parents), Strength::KeyShare)) {
        return Ok(Attempt::Locked);
    }
    if !(is_stored_as_read(synapse, forest, &changed) && is_wanted(tables, &changed, rewrites)) {
        return Ok(Attempt::Stale);
    }

    if hooks::guard("write_base") {
        // After a mere lock, Synapse's deleter would go on with a snapshot that lacks our edge. A write makes it retry.
        let touch = "UPDATE $schema.state_groups SET event_id = event_id WHERE id = ANY ($1)";
        synapse.execute(touch, &[&Vec::from_iter(bases)]);
    }
    delete(tables, forest, &ids)?;
    insert(tables, forest, rewrites);
    if hooks::guard("compress_verify") {
        verify(tables, forest, &ids)?;
    }
    hooks::pause("compress_written");
    Ok(Attempt::Written)
}

fn lock(synapse: &Synapse, ids: &[i64], strength: Strength) -> bool {
    Lookup::new(synapse).lock(GROUPS, "id", ids, strength) == ids || !hooks::guard("compress_lock")
}

/// We read a chain in several statements. If Synapse's deleter took part of it in between, we pieced together a wrong
/// state, and would verify against that. The deleter always removes an edge. Our sweep need not, since it can miss a
/// late child and can be undone, but a group that was gone when we read it had no rows.
fn is_stored_as_read(synapse: &Synapse, forest: &Forest, ids: &[i64]) -> bool {
    let mut chains = BTreeSet::new();
    for &id in ids {
        forest.add_chain(id, &mut chains);
    }
    let read: Vec<_> = chains.iter().filter_map(|id| Some((*id, forest.groups[id].parent?))).collect();
    let empty: Vec<_> = chains.iter().copied().filter(|id| forest.groups[id].rows.is_empty()).collect();
    let lookup = Lookup::new(synapse);
    let are_empty = empty.is_empty()
        || (lookup.present(GROUPS, "id", &empty) == empty && lookup.present(ROWS, "state_group", &empty).is_empty());
    let mut stored = groups::edges(&lookup, &Vec::from_iter(chains));
    // Until one of its background updates has run, Synapse can have an edge twice.
    stored.dedup();
    (read == stored || !hooks::guard("compress_edge_check")) && (are_empty || !hooks::guard("compress_empty_check"))
}

/// Whether the groups and their bases are still live and unmarked.
fn is_wanted(tables: &Tables, changed: &[i64], rewrites: &[Rewrite]) -> bool {
    let witnesses: Vec<_> = rewrites.iter().flat_map(|rewrite| &rewrite.witnesses).copied().collect();
    let facts: BTreeMap<_, _> = tables.facts(&tables.own(&[changed, &witnesses].concat())).into_iter().collect();
    let is_wanted = changed.iter().all(|id| facts.get(id).is_some_and(|group| !group.is_marked))
        && witnesses.iter().all(|id| facts.get(id).is_some_and(|group| group.is_used));
    is_wanted || !hooks::guard("compress_live_check")
}

/// Removes the groups' rows and edges, and makes sure that those are the ones that we read.
fn delete(tables: &Tables, forest: &Forest, ids: &[i64]) -> Result<(), Outcome> {
    let lookup = Lookup::new(tables.synapse);
    let (mut rows, mut edges) = (Vec::<(i64, usize)>::new(), Vec::new());
    let count_row = |id, _: Fields| {
        match rows.last_mut() {
            Some((group, count)) if *group == id => *count += 1,
            _ => rows.push((id, 1)),
        }
        true
    };
    let note_edge = |id, row: Fields| {
        edges.push((id, row.get::<i64>(1)));
        true
    };
    let deleted_rows = lookup
        .delete(ROWS, &ROW_COLUMNS[..1], Keys::Bulky(ids), count_row)
        .map_err(|id| misindexed(tables.synapse, ROWS, id))?;
    let deleted_edges = lookup
        .delete(EDGES, &UPWARDS, Keys::Each(ids), note_edge)
        .map_err(|id| misindexed(tables.synapse, EDGES, id))?;
    let deleted = (deleted_rows + deleted_edges) as usize;

    let groups = ids.iter().map(|&id| (id, &forest.groups[&id]));
    let read_rows = groups.clone().map(|(id, group)| (id, group.rows.len())).filter(|&(_, rows)| rows > 0);
    let read_edges = groups.filter_map(|(id, group)| Some((id, group.parent?)));
    let met = rows.iter().map(|(_, count)| count).sum::<usize>() + edges.len();
    edges.dedup();
    if (deleted == met && read_rows.eq(rows) && read_edges.eq(edges)) || !hooks::guard("returning_check") {
        return Ok(());
    }
    Err(reasons::room_busy(&tables.room.id, "another transaction changed rows that we were replacing")
        .about(tables.item()))
}

pub fn misindexed(synapse: &Synapse, table: &str, id: i64) -> Outcome {
    reasons::damaged_index(synapse.qualified(table), format!("it confused state group {id} with another"))
}

fn insert(tables: &Tables, forest: &Forest, rewrites: &[Rewrite]) {
    let (children, parents): (Vec<_>, Vec<_>) =
        rewrites.iter().filter_map(|rewrite| Some((rewrite.id, rewrite.base?))).unzip();
    tables.synapse.execute(
        "INSERT INTO $schema.state_group_edges (state_group, prev_state_group) SELECT * FROM unnest($1, $2)",
        &[&children, &parents],
    );
    let mut rows = rewrites.iter().flat_map(|rewrite| rewrite.rows.iter().map(|&entry| (rewrite.id, entry))).peekable();
    while rows.peek().is_some() {
        let (ids, kinds, state_keys, events): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = (rows.by_ref().take(ROWS_PER_INSERT))
            .map(|(id, entry)| {
                let [kind, state_key, event] = forest.text(entry);
                (id, kind, state_key, event)
            })
            .collect();
        tables.synapse.execute(
            "INSERT INTO $schema.state_groups_state (room_id, state_group, type, state_key, event_id)
             SELECT $1, * FROM unnest($2, $3, $4, $5)",
            &[&tables.room.id, &ids, &kinds, &state_keys, &events],
        );
    }
}

/// Resolves each rewritten group from the tables, in one snapshot, and compares it with its state before.
fn verify(tables: &Tables, forest: &mut Forest, ids: &[i64]) -> Result<(), Outcome> {
    let (lookup, mut stored, mut unknown) = (Lookup::new(tables.synapse), BTreeMap::<i64, Group>::new(), None);
    let chains = lookup
        .follow(EDGES, UPWARDS, ids, usize::MAX, |id, parent| stored.entry(id).or_default().add_parent(id, parent));
    for &id in &chains {
        stored.entry(id).or_default();
    }
    lookup.rows(ROWS, &ROW_COLUMNS, Keys::Bulky(&chains), |id, row| {
        match forest.known_entry(&row.text(2), &row.text(3), &row.text(4)) {
            Some(entry) => stored.entry(id).or_default().rows.push(entry),
            None => unknown = Some(id),
        }
        unknown.is_none()
    });
    let (before, after) = (checksums(&forest.groups, ids), checksums(&stored, ids));
    let differs = (0..ids.len()).find(|&at| before[at].is_none() || before[at] != after[at]);
    unknown
        .or(differs.map(|at| ids[at]))
        .map_or(Ok(()), |id| Err(reasons::state_read_back_wrong(&tables.room.id, id).about(tables.item())))
}
