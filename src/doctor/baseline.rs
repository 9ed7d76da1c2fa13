//! A checksum of the state of each group in use, recorded at one time and compared at another.

use crate::engine;
use crate::outcome::{OrRaise, Outcome};
use crate::pg::lock::{Lock, Until};
use crate::pg::report::{self, Code};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Sql, Timestamp};
use crate::storage::space;
use crate::synapse::Synapse;
use crate::synapse::digest::{GROUPS_AT_ONCE, StateReader};
use crate::words;

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Changed,
    Purged,
    Same,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Changed => "changed",
            Self::Purged => "purged",
            Self::Same => "same",
        }
    }
}

/// What has become of a room's groups.
#[derive(Default)]
pub struct Comparison {
    pub room: String,
    same: i64,
    unused: i64,
    changed: i64,
    first_changed: Option<i64>,
}

/// Four bytes a group miss one change in four billion.
fn shortened(checksum: Option<u128>) -> i32 {
    checksum.map_or(0, |sum| sum as i32)
}

/// Replaces the baseline. Commits as it goes, so it must run inside a procedure.
pub fn record() {
    fn step<T>(work: impl FnOnce(&StateReader) -> Result<T, Outcome>) -> T {
        Commits::Procedure.transaction(|| {
            engine::check_install().or_raise();
            transaction::in_scratch_memory(|| work(&StateReader::open(&Synapse::locate()?)?)).or_raise()
        })
    }
    step(|_| begin());
    let (mut room, mut rooms, mut recorded) = (String::new(), 0, 0);
    while let Some(next) = step(|reader| Ok(reader.room_after(&room))) {
        let (recorded_before, mut after) = (recorded, i64::MIN);
        while let groups @ [.., last] = &step(|reader| Ok(reader.groups_after(&next, after)))[..] {
            for groups in groups.chunks(GROUPS_AT_ONCE) {
                recorded += step(|reader| add(reader, &next, groups));
            }
            after = *last;
        }
        (room, rooms) = (next, rooms + i64::from(recorded > recorded_before));
    }
    step(|_| Ok(Sql::as_extension_owner().execute("UPDATE synapse_prune.baseline SET is_complete = true", &[])));
    Lock::baseline().release();
    let (groups, rooms) = (words::count(recorded, "state group"), words::count(rooms, "room"));
    report::notice(format!("Recorded the state of {groups} in {rooms}. prune_verify() compares with it."));
}

fn begin() -> Result<(), Outcome> {
    engine::check_may_write()?;
    take_lock(Until::Released);
    let sql = Sql::as_extension_owner().planned_freely();
    sql.execute("TRUNCATE synapse_prune.baseline, synapse_prune.baseline_groups", &[]);
    sql.execute("INSERT INTO synapse_prune.baseline (began_at) VALUES (now())", &[]);
    Ok(())
}

fn take_lock(until: Until) {
    if !Lock::baseline().try_acquire(until) {
        let message = "another call of prune_baseline() or prune_verify() is under way";
        report::fail(Code::ERRCODE_OBJECT_IN_USE, message, "Let it finish.");
    }
}

/// Returns how many of the groups are in use.
fn add(reader: &StateReader, room: &str, groups: &[i64]) -> Result<i64, Outcome> {
    space::ensure(0)?;
    transaction::skip_flush_at_commit();
    let (used, checksums): (Vec<_>, Vec<_>) =
        reader.checksums(groups, None).into_iter().map(|(group, sum)| (group, shortened(sum))).unzip();
    if let Some(first) = used.first() {
        let text = "INSERT INTO synapse_prune.baseline_groups VALUES ($1, $2, $3, $4)";
        Sql::as_extension_owner().execute(text, &[&room, first, &used, &checksums]);
    }
    Ok(used.len() as i64)
}

/// Each room of the baseline, worst first.
pub fn compare(synapse: &Synapse) -> Vec<Comparison> {
    let (reader, sql) = (StateReader::open(synapse).or_raise(), Sql::as_extension_owner());
    if !crate::pg::server::is_standby() {
        take_lock(Until::TransactionEnds);
    }
    let problem = match sql
        .optional::<(Timestamp, bool)>("SELECT began_at, is_complete FROM synapse_prune.baseline", &[])
    {
        None => Some("there is no baseline".into()),
        Some((began_at, is_complete)) => (!is_complete).then(|| format!("the baseline of {began_at} was not finished")),
    };
    if let Some(problem) = problem {
        let hint = "Run CALL prune_baseline() before the work that you want to check.";
        report::fail(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, problem, hint);
    }

    let (mut rooms, mut after) = (Vec::<Comparison>::new(), (String::new(), i64::MIN));
    while let Some((room, groups, before)) = sql.optional::<(String, Vec<i64>, Vec<i32>)>(
        "SELECT room_id, groups, checksums FROM synapse_prune.baseline_groups
         WHERE (room_id, first_group) > ($1, $2) ORDER BY room_id, first_group LIMIT 1",
        &[&after.0, &after.1],
    ) {
        after = (room.clone(), groups[0]);
        let mut comparison =
            rooms.pop_if(|last| last.room == room).unwrap_or(Comparison { room, ..Default::default() });
        let now = transaction::in_scratch_memory(|| reader.checksums(&groups, None));
        for (group, before) in groups.into_iter().zip(before) {
            comparison.count(group, now.get(&group).map(|&now| shortened(now) == before));
        }
        rooms.push(comparison);
    }
    rooms.sort_by_key(Comparison::status);
    rooms
}

impl Comparison {
    /// `is_same` is `None` for a group that no event uses now.
    fn count(&mut self, group: i64, is_same: Option<bool>) {
        match is_same {
            None => self.unused += 1,
            Some(true) => self.same += 1,
            Some(false) => (self.changed, self.first_changed) = (self.changed + 1, self.first_changed.or(Some(group))),
        }
    }

    pub fn status(&self) -> Status {
        match self {
            Self { changed: 1.., .. } => Status::Changed,
            Self { unused: 1.., .. } => Status::Purged,
            _ => Status::Same,
        }
    }

    pub fn detail(&self) -> String {
        let groups = |count| words::count(count, "state group");
        let changed = self.first_changed.map(|first| {
            format!(
                "The state of {} has changed, first that of group {first}: see docs/safety.md.",
                groups(self.changed)
            )
        });
        let unused = (self.unused > 0).then(|| format!("Synapse has removed the events of {}.", groups(self.unused)));
        let same = (self.same > 0).then(|| format!("The state of {} is the same.", groups(self.same)));
        words::sentences([changed, unused, same].into_iter().flatten())
    }
}
