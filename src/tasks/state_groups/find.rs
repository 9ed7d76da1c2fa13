//! Finds the dead groups in one page of ids. Reads only.

use std::collections::HashSet;

use super::graph::{self, GroupSet};
use crate::synapse::rooms::Health;
use crate::synapse::{Synapse, state};
use crate::tasks::Batch;

/// Tables in which a group that no longer exists can leave rows behind.
pub const LEFTOVER_TABLES: [&str; 3] = ["state_groups_state", "state_group_edges", "state_groups_pending_deletion"];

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
    pub fn page(self, batch: &Batch, lowest: i64, highest: i64) -> Page {
        let size = batch.size("looking for unreferenced groups", 2000, 50_000);
        let mut ids = self.existing(batch.request.room.as_deref(), lowest, highest, size);
        let mut end = if ids.len() as i64 == size { ids[ids.len() - 1] } else { lowest };
        if batch.request.room.is_none() {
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
        batch.used(ids.len() as i64);

        let mut unreferenced: Vec<(i64, Option<String>, Vec<i64>)> = self.synapse.rows(
            &format!(
                "SELECT u.id, (SELECT room_id FROM $schema.state_groups WHERE id = u.id LIMIT 1),
                        ARRAY(SELECT state_group FROM $schema.state_group_edges WHERE prev_state_group = u.id)
                 FROM unnest($1) u(id) WHERE NOT {}",
                state::is_root_sql(self.synapse, "u.id")
            ),
            &[&ids],
        );
        unreferenced.sort_unstable_by_key(|group| std::cmp::Reverse(group.0));
        self.health.examine(self.synapse, unreferenced.iter().filter_map(|group| group.1.as_deref()));
        let skipped_for_purge =
            unreferenced.iter().any(|group| group.1.as_ref().is_some_and(|room| self.purging.contains(room)));
        unreferenced.retain(|(id, room, _)| {
            room.as_ref()
                .is_none_or(|room| *id <= self.ceiling && !self.health.is_damaged(room) && !self.purging.contains(room))
        });
        let dead = graph::dead(unreferenced.iter().map(|(id, _, children)| (*id, children.as_slice())), self.known);
        let dead = unreferenced.iter().filter(|group| dead.contains(group.0));
        Page {
            dead: dead.map(|(id, room, _)| Dead { id: *id, exists: room.is_some() }).collect(),
            next: (end > lowest).then(|| end - 1),
            skipped_for_purge,
        }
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
