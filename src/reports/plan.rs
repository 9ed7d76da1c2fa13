//! The rows of `prune_plan()`.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::{counted, dry_run};
use crate::contract::{self, Spec, Subject};
use crate::engine::Report;
use crate::outcome::Status;
use crate::pg::{disk, server, transaction};
use crate::settings::{self, how_to_switch_on};
use crate::storage::sizes::{self, Size};
use crate::storage::space;
use crate::synapse::Synapse;
use crate::tasks::{abandoned_rooms, compress, reclaim, state_groups};
use crate::words;

/// So that psql's table fits 100 columns.
const NOTE_WIDTH: usize = 42;
const STREAMS: &str = "old stream rows";

/// Rates of `CALL prune_all()` in `make bench`, rounded down.
const STREAM_ROWS_PER_SECOND: f64 = 800e3;
const STATE_ROWS_SEARCHED_PER_SECOND: f64 = 2e6;
const STATE_ROWS_REMOVED_PER_SECOND: f64 = 200e3;
const ROWS_COMPRESSED_PER_SECOND: f64 = 350e3;
const EVENTS_PURGED_PER_SECOND: f64 = 2e3;
/// From half a byte for old stream rows to three for small state groups.
const WAL_PER_BYTE_GIVEN_BACK: f64 = 1.5;
/// Synapse looks for rooms to purge once a minute.
const WAIT_FOR_SCHEDULER: Duration = Duration::from_secs(30);

pub struct Step {
    pub name: &'static str,
    pub bytes: Option<i64>,
    pub takes: Option<Duration>,
    pub note: String,
    /// `CALL prune_all()` would do it at the present settings.
    is_on: bool,
    room_needed: i64,
}

impl Step {
    fn new(name: &'static str, bytes: i64, takes: Duration, note: impl Into<String>) -> Self {
        Self { takes: Some(takes), is_on: true, ..Self::fact(name, Some(bytes), note) }
    }

    /// A row that is no work of ours.
    fn fact(name: &'static str, bytes: Option<i64>, note: impl Into<String>) -> Self {
        Self { name, bytes, takes: None, note: note.into(), is_on: false, room_needed: 0 }
    }

    fn off(self, advice: String) -> Self {
        Self { is_on: false, note: words::sentences(["Off.", &advice]), ..self }
    }
}

pub fn plan(synapse: &Synapse, budget: Duration) -> Vec<Step> {
    let deadline = Instant::now() + budget;
    let measured = sizes::measure(synapse);
    let (sizes, unmeasured) = (&measured.sizes, &measured.unmeasured);
    let dead_space = reclaim::forecast_without(synapse, &Vec::from_iter(unmeasured.iter().map(|table| table.oid)));
    let tables = sizes.iter().map(|size| &size.relation).chain(unmeasured.iter().map(|table| &table.relation));
    let removes_rows = |task: &&str| tables.clone().any(|table| sizes::removes_from(task, table));
    let is_here = |spec: &&Spec| !matches!(spec.subject, Subject::Store(store) if synapse.is_elsewhere(store));
    let removers: Vec<_> = contract::specs().filter(is_here).map(|spec| spec.name).filter(removes_rows).collect();
    let time_for_backfill = deadline.saturating_duration_since(Instant::now()) / 4;
    let runs = dry_run(&removers, None, deadline - time_for_backfill);

    let (mut steps, mut streams_on, mut streams_off) = (Vec::new(), Vec::new(), Vec::new());
    for (place, run) in runs.iter().enumerate() {
        let mut step = removal(synapse, sizes, run);
        let is_alike = |earlier: &&Report| earlier.has_same_cause(run) && contract::is_on(earlier.task);
        if let Some(earlier) = runs[..place].iter().filter(|_| run.status >= Status::Refused).find(is_alike) {
            let is_stream = |run: &Report| ![state_groups::NAME, compress::NAME].contains(&run.task);
            if is_stream(run) {
                continue;
            }
            step.note = format!("As for {}.", if is_stream(earlier) { STREAMS } else { earlier.task });
        }
        match run.task {
            state_groups::NAME => steps.push(step),
            compress::NAME => {
                steps.extend(backfill(synapse, sizes, &step, deadline));
                steps.push(step);
            }
            _ if !contract::is_on(run.task) => streams_off.push(step),
            _ if step.bytes.is_none() => steps.push(Step { name: STREAMS, ..step }),
            _ => streams_on.push(step),
        }
    }
    steps.push(together(STREAMS, streams_on, "Rows that Synapse no longer reads."));
    steps.push(together("other stream rows", streams_off, "Off. Read docs/streams.md first."));
    steps.push(abandoned(synapse, sizes));
    if synapse.state().has_outside_compressor_tables() {
        let note = "Unused state stays until synapse_auto_compressor has gone over it, or its tables are dropped.";
        steps.push(Step::fact("outside compressor", None, note));
    }
    steps.retain(|step| step.bytes != Some(0));
    let (bytes, room_needed) = (dead_space.bytes(), dead_space.room_needed);
    let mut note =
        words::sentences([if bytes > 0 { "Left by rows that are already gone." } else { "" }, &dead_space.notes]);
    for step in steps.iter().filter(|step| step.bytes.is_none()) {
        note = note.replace(&step.note, &format!("As for {}.", step.name));
    }
    if !note.is_empty() {
        steps.push(Step { room_needed, ..Step::new("dead space", bytes, dead_space.time, note) });
    }
    let left_out = sizes::left_out(measured.set_aside());
    if !left_out.is_empty() {
        steps.push(Step::fact("not measured", None, left_out));
    }
    steps.sort_by_key(|step| Reverse(step.bytes));

    let room_needed = steps.iter().filter(|step| step.is_on).map(|step| step.room_needed).max().unwrap_or(0);
    let given_back = sum(steps.iter().filter(|step| step.is_on)).0;
    steps.push(total(&steps));
    steps.extend(disk_use(room_needed, given_back));
    // A name that is cut in two could not be pasted.
    let wrapping = textwrap::Options::new(NOTE_WIDTH)
        .break_words(false)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    for step in &mut steps {
        step.note = textwrap::fill(&step.note, &wrapping);
    }
    steps
}

/// A task that removes rows, together with the shrinking of its tables afterwards.
fn removal(synapse: &Synapse, sizes: &[Size], run: &Report) -> Step {
    let Some(rows) = counted(run) else {
        let note = if run.status == Status::More { "Not reached: give a larger budget.".into() } else { run.detail() };
        return Step::fact(run.task, None, note);
    };
    let tables: Vec<_> = sizes.iter().filter(|size| sizes::removes_from(run.task, &size.relation)).collect();
    let (rows, all_rows) = (rows as f64, tables.iter().map(|table| table.live_rows).sum::<i64>().max(1) as f64);
    let (seconds, note) = match run.task {
        state_groups::NAME => {
            let grace = words::duration(settings::STATE_GRACE.duration());
            let note = format!("State that no event uses. It goes in a second call, {grace} after the first.");
            (all_rows / STATE_ROWS_SEARCHED_PER_SECOND + rows / STATE_ROWS_REMOVED_PER_SECOND, note)
        }
        compress::NAME => (all_rows / ROWS_COMPRESSED_PER_SECOND, "The same state in fewer rows.".into()),
        _ => (rows / STREAM_ROWS_PER_SECOND, String::new()),
    };
    let after = reclaim::after_removing(synapse, &tables, (rows / all_rows).clamp(0.0, 1.0));
    let takes = Duration::from_secs_f64(seconds.max(0.0)) + after.time;
    let step = Step { room_needed: after.room_needed, ..Step::new(run.task, after.bytes, takes, note) };
    match (contract::is_on(run.task), settings::task_is_on(run.task)) {
        (true, _) => step,
        (false, true) => step.off("prune_check() says how to take over from synapse_auto_compressor.".into()),
        (false, false) => step.off(how_to_switch_on(run.task)),
    }
}

/// What `compress_backfill` would add to this step, if it is off and that is more than the error of two samples.
fn backfill(synapse: &Synapse, sizes: &[Size], without: &Step, deadline: Instant) -> Option<Step> {
    let bytes_without = without.bytes.filter(|_| !settings::COMPRESS_BACKFILL.get())?;
    let run = settings::with_backfill(|| dry_run(&[compress::NAME], None, deadline)).pop()?;
    let with = removal(synapse, sizes, &run);
    let bytes = Some(with.bytes? - bytes_without).filter(|bytes| *bytes > bytes_without / 10)?;
    let advice = format!(
        "Keeps fewer copies of old history. To switch it on, as a superuser run ALTER DATABASE {} SET \
         synapse_prune.compress_backfill = on and connect again.",
        server::quoted_database_name()
    );
    Some(Step::new("compress_backfill", bytes, with.takes?, "").off(advice))
}

fn abandoned(synapse: &Synapse, sizes: &[Size]) -> Step {
    let (name, is_on) = (abandoned_rooms::NAME, settings::task_is_on(abandoned_rooms::NAME));
    let totals = match transaction::attempt(|| abandoned_rooms::estimate(synapse)) {
        Ok(totals) => totals,
        Err(refusal) => return Step::fact(name, (!is_on).then_some(0), refusal.sentence()),
    };
    let share = totals.bytes as f64 / sizes.iter().map(Size::live_bytes).sum::<i64>().max(1) as f64;
    let after = reclaim::after_removing(synapse, &Vec::from_iter(sizes), share.min(1.0));
    let purging = WAIT_FOR_SCHEDULER + Duration::from_secs_f64(totals.events as f64 / EVENTS_PURGED_PER_SECOND);
    let note = format!("Purges {} that all local users have left. No undo.", words::count(totals.rooms, "room"));
    let step = Step { room_needed: after.room_needed, ..Step::new(name, totals.bytes, purging + after.time, &note) };
    if is_on { step } else { step.off(format!("{note} {}", how_to_switch_on(name))) }
}

/// One row for the stream tasks. If they are off, it names those that would give something.
fn together(name: &'static str, mut steps: Vec<Step>, note: &str) -> Step {
    steps.retain(|step| step.bytes > Some(0));
    let (bytes, takes) = sum(&steps);
    let room_needed = steps.iter().map(|step| step.room_needed).max().unwrap_or(0);
    let off: Vec<_> = steps.iter().filter(|step| !step.is_on).map(|step| step.name).collect();
    if off.is_empty() {
        return Step { room_needed, ..Step::new(name, bytes, takes, note) };
    }
    Step { is_on: false, ..Step::new(name, bytes, takes, format!("{note} {}", how_to_switch_on(&off.join(", +")))) }
}

fn sum<'a>(steps: impl IntoIterator<Item = &'a Step>) -> (i64, Duration) {
    let add = |(bytes, takes), step: &Step| (bytes + step.bytes.unwrap_or(0), takes + step.takes.unwrap_or_default());
    steps.into_iter().fold((0, Duration::ZERO), add)
}

fn total(steps: &[Step]) -> Step {
    let (bytes, takes) = sum(steps.iter().filter(|step| step.is_on));
    if !settings::task_is_on(reclaim::NAME) {
        let note = format!("No file shrinks while reclaim is off. {}", how_to_switch_on(reclaim::NAME));
        return Step::new("total", 0, takes, note);
    }
    let size = words::bytes(disk::database_bytes());
    let gap = if steps.iter().any(|step| step.bytes.is_none()) { ", without what has no figure" } else { "" };
    if bytes < settings::RECLAIM_MIN_SIZE.get() {
        return Step::new("total", 0, takes, format!("Of {size}{gap}. Too little to shrink a file."));
    }
    let place = if server::is_standby() { "On the primary" } else { "To start" };
    Step::new("total", bytes, takes, format!("Of {size}{gap}. {place}: CALL prune_all();"))
}

/// What the work needs of the disk, and what else is on it.
fn disk_use(room_needed: i64, given_back: i64) -> Vec<Step> {
    let needed = room_needed + space::reserve();
    let note = match disk::free_for_data() {
        Some(free) if free >= needed => format!("Enough: {} is free.", words::bytes(free)),
        Some(free) if free > space::reserve() => {
            format!("Only {} is free, so large indexes wait until the tables have shrunk.", words::bytes(free))
        }
        Some(free) => format!("Only {} is free. See docs/disk-full.md.", words::bytes(free)),
        None => String::new(),
    };
    let reserve = format!("Of what is needed, {} is only a reserve and stays free.", words::bytes(space::reserve()));
    let mut rows = vec![Step::fact("free space needed", Some(needed), words::sentences([note, reserve]))];

    let (wal, holders) = (disk::wal_bytes(), space::why_wal_is_held());
    let usual = format!("{} PostgreSQL reuses it; never delete it.", wal_growth(wal, given_back));
    let note = if holders.is_empty() { usual } else { holders };
    rows.push(Step::fact("pg_wal", Some(wal), note));
    let ours = disk::database_bytes() + if disk::wal_is_beside_data() { wal } else { 0 };
    let others = disk::data_file_system().map(|disk| (disk.used - ours).max(0));
    rows.push(Step::fact("rest of the disk", others, "Other databases and files, such as media."));
    rows
}

/// The server reuses its files beyond `max_wal_size`, and on a tight disk we have it do so sooner.
fn wal_growth(wal: i64, given_back: i64) -> String {
    let written = (given_back as f64 * WAL_PER_BYTE_GIVEN_BACK) as i64;
    match (written.min(disk::Wal::limit()) - wal).min(space::wal_headroom()) {
        growth @ 1.. => format!("The work adds about {} to it.", words::bytes(growth)),
        _ => "The work adds little to it.".into(),
    }
}
