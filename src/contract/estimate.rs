//! What a task would give back. A dry run is the only count: the plan and the reports show what it has found.

use std::time::Duration;

use super::{Access, Task, shrinker};
use crate::pg::Timestamp;
use crate::storage::Samples;
use crate::storage::sizes::Size;
use crate::synapse::Synapse;

#[derive(Clone, Copy, Default)]
pub struct Gain {
    /// To the file system.
    pub bytes: i64,
    /// Roughly, for `CALL prune_all()`.
    pub time: Duration,
    /// The free space that the largest step needs, beyond `min_free_space`.
    pub room_needed: i64,
}

/// Of steps that run one after another, so that they need their room in turn.
impl std::iter::Sum for Gain {
    fn sum<I: Iterator<Item = Self>>(steps: I) -> Self {
        steps.fold(Self::default(), |sum, step| Self {
            bytes: sum.bytes + step.bytes,
            time: sum.time + step.time,
            room_needed: sum.room_needed.max(step.room_needed),
        })
    }
}

#[derive(Default)]
pub struct Estimate {
    pub gain: Gain,
    /// Sentences for the task's row of the plan.
    pub note: String,
    /// A setting that is off, and a sentence on it. The plan shows what more the task would free with it.
    pub option: Option<(&'static str, &'static str)>,
    /// The name and note of a row of the plan, on something that keeps the task from freeing more.
    pub obstacle: Option<(&'static str, &'static str)>,
    /// The rooms that the task would have purged, and when each was left.
    pub purged_rooms: Vec<(String, Timestamp)>,
    /// What the task would free in each room whose history it would cut.
    pub bytes_by_room: Vec<(String, i64)>,
    /// Empty if the rows are spread evenly over the task's tables.
    pub rows_by_table: Vec<(&'static str, i64)>,
}

/// What a dry run has counted.
pub struct Counted<'a> {
    pub synapse: &'a Synapse,
    /// Of every table.
    pub sizes: &'a [Size],
    pub samples: &'a Samples,
    pub task: &'a dyn Task,
    pub rows: i64,
}

impl Counted<'_> {
    /// Those that the rows are in.
    fn tables(&self) -> Vec<&Size> {
        let names = self.task.tables_with(&[Access::Prune, Access::Compress]);
        self.sizes.iter().filter(|size| names.contains(&size.relation.as_str())).collect()
    }

    /// All that those tables have.
    pub fn live_rows(&self) -> f64 {
        self.tables().iter().map(|table| table.live_rows).sum::<i64>().max(1) as f64
    }

    /// For a task that takes so many seconds to remove the rows. Shrinking the tables afterwards is added.
    pub fn estimate(&self, seconds: f64, note: impl Into<String>) -> Estimate {
        let (tables, share) = (self.tables(), self.rows as f64 / self.live_rows());
        let is_pruned = |size: &Size| tables.iter().any(|table| table.relation == size.relation);
        let gain = self.gain(|size| if is_pruned(size) { share } else { 0.0 }, seconds);
        Estimate { gain, note: note.into(), ..Estimate::default() }
    }

    /// The same where each table loses a share of its own.
    pub fn estimate_by_table(&self, rows_by_table: Vec<(&'static str, i64)>, seconds: f64, note: &str) -> Estimate {
        let share_of = |size: &Size| {
            let (_, rows) = rows_by_table.iter().find(|(table, _)| *table == size.relation)?;
            Some(*rows as f64 / size.live_rows.max(1) as f64)
        };
        let gain = self.gain(|size| share_of(size).unwrap_or(0.0), seconds);
        Estimate { gain, note: note.into(), rows_by_table, ..Estimate::default() }
    }

    /// If each table loses this share of its live bytes, in so many seconds for all.
    pub fn gain(&self, share_of: impl Fn(&Size) -> f64, seconds: f64) -> Gain {
        let shares = self.sizes.iter().map(|size| (size, share_of(size).min(1.0))).filter(|(_, share)| *share > 0.0);
        let gain = shrinker().after_removing(self.synapse, &Vec::from_iter(shares));
        Gain { time: gain.time + Duration::from_secs_f64(seconds.max(0.0)), ..gain }
    }
}

/// The one task that gives dead space back to the file system.
pub trait Shrinker: Task {
    /// If each of these shares of a table's live rows were removed first. Space that is dead already is not counted.
    fn after_removing(&self, synapse: &Synapse, shares: &[(&Size, f64)]) -> Gain;
    /// For each table, a sentence on its dead space if there is something to say.
    fn about_dead_space(&self, synapse: &Synapse, tables: &[Size]) -> Vec<Option<String>>;
}
