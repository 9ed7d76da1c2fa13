//! Finds the dead groups in one page of ids. Reads only.

use std::collections::HashSet;

use super::graph::{self, GroupSet};
use crate::outcome::Outcome;
use crate::pg::Sql;
use crate::synapse::groups::{self, EDGES, MARKS, ROWS};
use crate::synapse::lookup::Lookup;
use crate::synapse::rooms::Health;
use crate::synapse::{Synapse, state};
use crate::tasks::Batch;

/// Tables in which a group that no longer exists can leave rows behind.
const LEFTOVER_TABLES: [&str; 3] = [ROWS, EDGES, MARKS];

/// Until a vacuum, the gaps that a sweep leaves are full of dead index entries. So a page spans only so many ids.
const IDS_PER_GROUP: i64 = 4;

pub struct Dead {
    pub id: i64,
    /// Otherwise only its rows, edges or mark are left.
    pub exists: bool,
}

pub struct Page {
    /// Highest first.
    pub dead: Vec<Dead>,
    /// The highest id that is still to be looked at.
    pub next: Option<i64>,
    pub skipped_for_purge: bool,
}

pub struct Search<'a> {
    pub synapse: &'a Synapse,
    /// Found dead on earlier pages, or in earlier passes.
    pub known: &'a GroupSet,
    pub health: &'a mut Health,
    pub purging: HashSet<String>,
    /// Existing groups above this count as live.
    pub ceiling: i64,
}

impl Search<'_> {
    /// Looks at ids from `highest` downwards, and not below `lowest`.
    pub fn page(self, batch: &Batch, lowest: i64, highest: i64) -> Result<Page, Outcome> {
        let size = batch.size("looking for unreferenced groups", 2000, 50_000);
        let mut ids = self.existing(batch.request.room.as_deref(), lowest, highest, size);
        let mut end = if ids.len() as i64 == size { ids[ids.len() - 1] } else { lowest };
        let mut spanned = 0;
        if batch.request.room.is_none() {
            let top = highest.min(self.synapse.sequence_value("state_group_id_seq").unwrap_or(highest));
            // A gap can also be a leap of the sequence, and is then crossed in ever longer steps.
            let gap = top.saturating_sub(ids.first().copied().unwrap_or(0));
            let reach = top.saturating_sub((size * IDS_PER_GROUP).max(gap / 100));
            if reach > end.max(0) {
                (end, spanned) = (reach, size);
                ids.retain(|&id| id >= end);
            }
            let gaps = gaps(&ids, end, highest);
            for table in LEFTOVER_TABLES {
                let leftovers = self.leftovers(table, &gaps, size);
                if leftovers.len() as i64 == size {
                    end = end.max(leftovers[leftovers.len() - 1]);
                }
                ids.extend(leftovers);
            }
            ids.retain(|&id| id >= end);
            ids.sort_unstable_by(|a, b| b.cmp(a));
            ids.dedup();
        }
        batch.used(spanned.max(ids.len() as i64));

        let lookup = Lookup::new(self.synapse);
        ids.reverse();
        let roots = state::roots(self.synapse, &lookup, &ids)?;
        ids.retain(|id| !roots.contains(id));
        let (rooms, children) = (groups::rooms(&lookup, &ids), groups::children(&lookup, &ids));
        self.health.examine(self.synapse, rooms.values().map(String::as_str));
        let skipped_for_purge = rooms.values().any(|room| self.purging.contains(room));
        let may_go = |id: &&i64| {
            rooms.get(id).is_none_or(|room| {
                **id <= self.ceiling && !self.health.is_damaged(room) && !self.purging.contains(room)
            })
        };
        let unreferenced =
            ids.iter().rev().filter(may_go).map(|id| (*id, children.get(id).map_or(&[][..], Vec::as_slice)));
        let dead =
            graph::dead(unreferenced, self.known).into_iter().map(|id| Dead { id, exists: rooms.contains_key(&id) });
        Ok(Page { dead: dead.collect(), next: (end > lowest).then(|| end - 1), skipped_for_purge })
    }

    fn existing(&self, room: Option<&str>, lowest: i64, highest: i64, size: i64) -> Vec<i64> {
        let in_room = if room.is_some() { "AND room_id = $4" } else { "" };
        self.synapse.one(
            &format!(
                "SELECT ARRAY(SELECT id FROM $schema.state_groups WHERE id BETWEEN $1 AND $2 {in_room}
                              ORDER BY id DESC LIMIT $3)"
            ),
            &[&lowest, &highest, &size, &room],
        )
    }

    /// The highest ids that `table` has in the gaps between existing groups.
    fn leftovers(&self, table: &str, (from, to): &(Vec<i64>, Vec<i64>), size: i64) -> Vec<i64> {
        self.synapse.one(
            &format!(
                "SELECT ARRAY(SELECT state_group FROM (SELECT unnest($1), unnest($2)) gap(low, high), LATERAL (
                                SELECT DISTINCT state_group FROM $schema.{table}
                                WHERE state_group BETWEEN gap.low AND gap.high ORDER BY state_group DESC) found
                              LIMIT $3)"
            ),
            &[from, to, &size],
        )
    }
}

/// The ranges from `highest` down to `lowest` that `ids`, which descend, leave out: their low and their high ends.
fn gaps(ids: &[i64], lowest: i64, highest: i64) -> (Vec<i64>, Vec<i64>) {
    let highs = std::iter::once(Some(highest)).chain(ids.iter().map(|id| id.checked_sub(1)));
    let lows = ids.iter().map(|id| id.checked_add(1)).chain([Some(lowest)]);
    lows.zip(highs).filter_map(|(low, high)| low.zip(high)).filter(|(low, high)| low <= high).unzip()
}

/// A count that changes when a purge deletes references, as far as the statistics have heard of it.
pub fn references_deleted(synapse: &Synapse) -> i64 {
    let table = synapse.table("event_to_state_groups").map(|table| table.oid);
    Sql::private().one("SELECT coalesce(pg_stat_get_tuples_deleted($1) + pg_stat_get_tuples_updated($1), 0)", &[&table])
}

/// The lowest and the highest existing id, or zeros.
pub fn id_range(synapse: &Synapse) -> (i64, i64) {
    synapse.one("SELECT coalesce(min(id), 0), coalesce(max(id), 0) FROM $schema.state_groups", &[])
}

/// How much of a walk down `range` is done when `next` is the next id, from 0 to 1.
pub fn share_done((lowest, highest): (i64, i64), next: i64) -> f64 {
    ((highest as f64 - next as f64) / (highest as f64 - lowest as f64 + 1.0)).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::gaps;

    #[test]
    fn gaps_cover_what_the_ids_leave_out() {
        assert_eq!(gaps(&[9, 8, 4], 1, 12), (vec![10, 5, 1], vec![12, 7, 3]));
        assert_eq!(gaps(&[], 1, 2), (vec![1], vec![2]));
        assert_eq!(gaps(&[i64::MAX, i64::MIN], i64::MIN, i64::MAX), (vec![i64::MIN + 1], vec![i64::MAX - 1]));
    }
}
