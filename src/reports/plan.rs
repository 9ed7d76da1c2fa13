//! The rows of `prune_plan()`.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::{DryRuns, counted};
use crate::contract::{self, Estimate, Gain};
use crate::engine::Report;
use crate::outcome::Status;
use crate::pg::{disk, server};
use crate::settings::how_to_switch_on;
use crate::storage::{sizes, space};
use crate::synapse::Synapse;
use crate::{settings, words};

/// So that psql's table fits 100 columns.
const NOTE_WIDTH: usize = 42;
/// From half a byte for old stream rows to five for small state groups.
const WAL_PER_BYTE_GIVEN_BACK: f64 = 2.0;

pub struct Step {
    pub name: &'static str,
    pub bytes: Option<i64>,
    pub takes: Option<Duration>,
    pub note: String,
    /// What it adds to the total: nothing, unless `CALL prune_all()` would do it at the present settings.
    in_total: Gain,
}

impl Step {
    fn new(name: &'static str, gain: Gain, note: String, is_on: bool) -> Self {
        let in_total = if is_on { gain } else { Gain::default() };
        Self { name, bytes: Some(gain.bytes), takes: Some(gain.time), note, in_total }
    }

    /// A row that is no work of ours.
    fn fact(name: &'static str, bytes: Option<i64>, note: impl Into<String>) -> Self {
        Self { name, bytes, takes: None, note: note.into(), in_total: Gain::default() }
    }
}

/// A task that has been counted.
struct Share<'a> {
    step: &'static str,
    report: &'a Report,
    estimate: Estimate,
}

pub fn plan(synapse: &Synapse, budget: Duration) -> Vec<Step> {
    let (deadline, dry_runs) = (Instant::now() + budget, DryRuns::new(synapse));
    let left_out = sizes::left_out(dry_runs.measured().set_aside());
    let time_left = || deadline.saturating_duration_since(Instant::now());
    // The last quarter is for the options.
    let reports = dry_runs.run(|task| task.plan_step().is_some(), None, time_left() * 3 / 4);

    let (mut steps, mut shares) = (Vec::new(), Vec::new());
    for report in &reports {
        let (task, estimate) = (contract::task(report.task), dry_runs.estimate(report));
        let step = task.plan_step().expect("chosen for that");
        steps.extend(estimate.obstacle.map(|(name, note)| Step::fact(name, None, note)));
        if counted(report).is_some() {
            steps.extend(option(&dry_runs, report.task, &estimate, time_left()));
            shares.push(Share { step, report, estimate });
        } else if task.is_on() {
            let is_cut_short = report.status == Status::More;
            let note = if is_cut_short { "Not reached: give a larger budget.".into() } else { report.detail() };
            steps.push(Step::fact(step, None, note));
        }
    }
    shares.retain(|share| share.estimate.gain.bytes > 0 || share.report.totals.has_notes);
    shares.sort_by_key(|share| share.step);
    steps.extend(shares.chunk_by(|a, b| a.step == b.step).map(together));
    give_each_cause_once(&mut steps);
    if !left_out.is_empty() {
        steps.push(Step::fact("not measured", None, left_out));
    }
    steps.sort_by_key(|step| Reverse(step.bytes));

    let gain: Gain = steps.iter().map(|step| step.in_total).sum();
    let database_bytes = disk::database_bytes();
    steps.push(total(gain, database_bytes, steps.iter().any(|step| step.bytes.is_none())));
    steps.extend(disk_use(gain, database_bytes));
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

/// One row for the tasks of one step. They are all on, or all off.
fn together(shares: &[Share]) -> Step {
    let gain = shares.iter().map(|share| share.estimate.gain).sum();
    let (Share { step, estimate, .. }, task) = (&shares[0], contract::task(shares[0].report.task));
    if task.is_on() {
        return Step::new(step, gain, estimate.note.clone(), true);
    }
    let names: Vec<_> = shares.iter().map(|share| share.report.task).collect();
    let advice = task.done_elsewhere().filter(|_| settings::task_is_on(task.name()));
    let advice = advice.map_or_else(|| how_to_switch_on(&names.join(", +")), str::to_owned);
    let caution = if task.spec().on_by_default { "" } else { &estimate.note };
    Step::new(step, gain, words::sentences(["Off.", caution, &advice]), false)
}

/// What a setting that is off would add to a task's gain, if that is more than the error of two samples.
fn option(dry_runs: &DryRuns, task: &str, without: &Estimate, budget: Duration) -> Option<Step> {
    let (setting, note) = without.option?;
    let report = settings::with_on(setting, || dry_runs.run(|each| each.name() == task, None, budget)).pop()?;
    let with = dry_runs.estimate(&report).gain;
    let bytes = Some(with.bytes - without.gain.bytes).filter(|bytes| *bytes > without.gain.bytes / 10)?;
    let note = format!(
        "Off. {note} To switch it on, as a superuser run ALTER DATABASE {} SET synapse_prune.{setting} = on and \
         connect again.",
        server::quoted_database_name()
    );
    Some(Step::new(setting, Gain { bytes, ..with }, note, false))
}

/// A cause stays with the first row that it has left without a figure.
fn give_each_cause_once(steps: &mut Vec<Step>) {
    steps.dedup_by(|later, earlier| later.name == earlier.name && later.note == earlier.note);
    for place in 0..steps.len() {
        let (first, rest) = steps[place..].split_first_mut().expect("within the list");
        if first.bytes.is_none() && !first.note.starts_with("As for") {
            rest.iter_mut()
                .for_each(|step| step.note = step.note.replace(&first.note, &format!("As for {}.", first.name)));
        }
    }
}

fn total(gain: Gain, database_bytes: i64, lacks_figures: bool) -> Step {
    let (shrinker, size) = (contract::shrinker().spec().name, words::bytes(database_bytes));
    let gap = if lacks_figures { ", without what has no figure" } else { "" };
    let place = if server::is_standby() { "On the primary" } else { "To start" };
    let (bytes, note) = if !settings::task_is_on(shrinker) {
        (0, format!("No file shrinks while {shrinker} is off. {}", how_to_switch_on(shrinker)))
    } else if gain.bytes < settings::RECLAIM_MIN_SIZE.get() {
        (0, format!("Of {size}{gap}. Too little to shrink a file."))
    } else {
        (gain.bytes, format!("Of {size}{gap}. {place}:\nCALL prune_all(wait => true);"))
    };
    let pointer = sizes::pointer_to_explain(database_bytes - bytes).map(|sentence| format!("\n{sentence}"));
    Step::new("total", Gain { bytes, ..gain }, note + &pointer.unwrap_or_default(), true)
}

/// What the work needs of the disk, and what else is on it.
fn disk_use(gain: Gain, database_bytes: i64) -> Vec<Step> {
    let needed = gain.room_needed + space::reserve();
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
    let usual = format!("{} PostgreSQL reuses it; never delete it.", wal_growth(wal, gain.bytes));
    let note = if holders.is_empty() { usual } else { holders };
    rows.push(Step::fact("pg_wal", Some(wal), note));
    let ours = database_bytes + if disk::wal_is_beside_data() { wal } else { 0 };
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
