//! Visits the index entries of many keys, sharing a descent of the B-tree where that is cheaper.

use crate::pg::scan::{HeapTid, Scan};

/// Ids with up to about this many others between them share a descent of the tree.
pub const MAX_GAP: i64 = 16;
/// After skipping this many entries, a new descent is cheaper.
const MAX_SKIPPED: u32 = 48;
/// With this many ids, one more descent costs little by comparison.
pub const MANY_IDS: usize = 128;
/// With this many dead index entries, an id is worth a second pass that marks them.
const MANY_DEAD: usize = 4096;

#[derive(Clone, Copy)]
pub enum Keys<'a> {
    Each(&'a [i64]),
    /// For ids that can have thousands of rows. Heap order reads each page once.
    InHeapOrder(&'a [i64]),
    Between(i64, i64),
}

pub enum Then {
    NextEntry,
    NextKey,
    Stop,
}

pub fn walk_keys(scan: &mut Scan, keys: Keys, max_gap: i64, visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    match keys {
        Keys::Between(low, high) => {
            scan.seek(low, high);
            while let Some(key) = scan.next_key() {
                if matches!(visit(scan, key), Then::Stop) {
                    return false;
                }
            }
            true
        }
        Keys::Each(ids) => walk_runs(scan, ids, max_gap, visit),
        Keys::InHeapOrder(ids) => walk_by_page(scan, ids, max_gap, visit),
    }
}

fn walk_by_page(scan: &mut Scan, ids: &[i64], max_gap: i64, visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    let (mut key, mut places, mut keys_with_many_dead_entries) = (0, Vec::new(), Vec::new());
    let mut visit_all = |scan: &mut Scan, key, places: &mut Vec<HeapTid>| {
        let dead = scan.in_heap_order(places, |scan| !matches!(visit(scan, key), Then::Stop));
        keys_with_many_dead_entries.extend((dead >= Some(MANY_DEAD)).then_some(key));
        places.clear();
        dead.is_some()
    };
    let mut gather = |scan: &mut Scan, next| {
        let (place, last) = (scan.entry(), std::mem::replace(&mut key, next));
        let continues = last == next || visit_all(scan, last, &mut places);
        places.push(place);
        if continues { Then::NextEntry } else { Then::Stop }
    };
    let is_complete = walk_runs(scan, ids, max_gap, &mut gather) && visit_all(scan, key, &mut places);
    // Only a scan that goes from each entry straight to its row marks the dead ones, which later scans then skip.
    walk_runs(scan, &keys_with_many_dead_entries, max_gap, &mut |scan, _| {
        scan.is_visible();
        Then::NextEntry
    });
    is_complete
}

pub fn walk_runs(scan: &mut Scan, ids: &[i64], max_gap: i64, visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    assert!(ids.is_sorted());
    // A small table, such as that of the marks, often has nothing in the whole span.
    if ids.len() >= MANY_IDS {
        scan.seek(ids[0], ids[ids.len() - 1]);
        if scan.next_key().is_none() {
            return true;
        }
    }
    ids.chunk_by(|a, b| b.saturating_sub(*a) <= max_gap).all(|run| walk_run(scan, run, visit))
}

fn walk_run(scan: &mut Scan, mut wanted: &[i64], visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    let (last, mut skipped) = (wanted[wanted.len() - 1], 0);
    scan.seek(wanted[0], last);
    while let Some(key) = scan.next_key() {
        while wanted.first().is_some_and(|id| *id < key) {
            wanted = &wanted[1..];
        }
        match wanted.first() {
            None => break,
            Some(&id) if id == key => {
                skipped = 0;
                match visit(scan, key) {
                    Then::NextEntry => {}
                    Then::NextKey => wanted = &wanted[1..],
                    Then::Stop => return false,
                }
            }
            Some(&id) if skipped == MAX_SKIPPED => {
                skipped = 0;
                scan.seek(id, last);
            }
            Some(_) => skipped += 1,
        }
    }
    true
}

/// Visits the entries from `low` to `high` whose keys are not among `except`, which ascend.
pub fn walk_except(
    scan: &mut Scan,
    except: &[i64],
    low: i64,
    high: i64,
    visit: &mut impl FnMut(&mut Scan, i64) -> Then,
) {
    let gaps = gaps(except, low, high);
    for mut run in gaps.chunk_by(|(_, end), (start, _)| start.saturating_sub(*end) <= MAX_GAP / 4) {
        let (mut from, last, mut skipped) = (run[0].0, run[run.len() - 1].1, 0);
        scan.seek(from, last);
        while let Some(key) = scan.next_key() {
            run = &run[run.iter().take_while(|(_, end)| *end < key).count()..];
            let Some(&(start, _)) = run.first() else { break };
            from = from.max(start);
            if key >= from {
                skipped = 0;
                if matches!(visit(scan, key), Then::NextKey) {
                    let Some(next) = key.checked_add(1) else { return };
                    from = next;
                }
            } else if skipped == MAX_SKIPPED {
                skipped = 0;
                scan.seek(from, last);
            } else {
                skipped += 1;
            }
        }
    }
}

/// The ranges from `low` to `high` that `ids`, which ascend, leave out.
fn gaps(ids: &[i64], low: i64, high: i64) -> Vec<(i64, i64)> {
    let starts = std::iter::once(Some(low)).chain(ids.iter().map(|id| id.checked_add(1)));
    let ends = ids.iter().map(|id| id.checked_sub(1)).chain([Some(high)]);
    starts.zip(ends).filter_map(|(start, end)| start.zip(end)).filter(|(start, end)| start <= end).collect()
}

#[cfg(test)]
mod tests {
    use super::gaps;

    #[test]
    fn gaps_cover_what_the_ids_leave_out() {
        assert_eq!(gaps(&[4, 8, 9], 1, 12), [(1, 3), (5, 7), (10, 12)]);
        assert_eq!(gaps(&[], 1, 2), [(1, 2)]);
        assert_eq!(gaps(&[i64::MIN, i64::MAX], i64::MIN, i64::MAX), [(i64::MIN + 1, i64::MAX - 1)]);
    }
}
