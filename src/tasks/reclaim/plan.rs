//! Decides which tables and indexes are worth working on, and in which order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::shrink::Shrink;
use super::{cache, choice, rebuild};
use crate::outcome::Item;
use crate::pg::Oid;
use crate::pg::maintenance::PAGE_BYTES;
use crate::pg::transaction::Commits;
use crate::storage::parts::{self, Kind, Part};
use crate::storage::space;
use crate::storage::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::synapse::Synapse;
use crate::{settings, words};

/// Gains down to this fraction of `reclaim_min_size` count too, if their sum is large enough.
const SMALL_GAIN_DIVISOR: i64 = 32;
/// That is, if they reach `reclaim_min_size`, and this fraction of `reclaim_min_percent` of all that stays.
const SMALL_GAINS_SHARE_DIVISOR: i64 = 5;
const TABLES_NAMED: usize = 5;
/// An index is rebuilt before its table's vacuum if no more than this fraction of the rows stays.
const EARLY_LIVE_DIVISOR: i64 = 6;
/// It must also lose this fraction of the table's size, since a rebuild reads the whole table twice.
const EARLY_GAIN_DIVISOR: i64 = 10;

/// Rough rates of `CALL prune_all()`. `make bench ARGS=plan` prints the forecast beside the real time.
const SECONDS_PER_JOB: f64 = 0.1;
const VACUUMED_PER_SECOND: f64 = 250e6;
const MOVED_PER_SECOND: f64 = 12e6;
const REBUILT_PER_SECOND: f64 = 50e6;

#[derive(Clone)]
pub struct Candidate {
    pub part: Part,
    survey: Survey,
    pub may_move: bool,
    /// A rebuild before the table's vacuum. The index comes up again after the moves.
    pub is_early: bool,
    /// The bytes that the work would free, for the file system or for new rows; 0 if too small a share of the file.
    priority_bytes: i64,
    /// What would go back to the file system. A vacuum can be worth doing and give nothing back.
    pub gain: i64,
}

impl Candidate {
    /// Rows are moved in passes that fit, so only a rebuild has a least need.
    pub fn room_needed(&self) -> i64 {
        if self.part.kind == Kind::Index && self.gain > 0 { rebuild::room_needed(&self.survey) } else { 0 }
    }

    /// Roughly, at full speed.
    pub fn time(&self) -> Duration {
        time_of_job(self.part.kind, self.may_move, self.survey.size, self.survey.packed())
    }
}

pub fn small_gain() -> i64 {
    (settings::RECLAIM_MIN_SIZE.get() / SMALL_GAIN_DIVISOR).max(PAGE_BYTES)
}

pub fn time_of_job(kind: Kind, may_move: bool, size: i64, packed: i64) -> Duration {
    let (size, packed) = (size as f64, packed as f64);
    let seconds = match kind {
        Kind::Index => packed / REBUILT_PER_SECOND,
        _ if !may_move => size / VACUUMED_PER_SECOND,
        // If the rows are spread evenly, this share of them lies in the end that goes.
        _ => 2.0 * size / VACUUMED_PER_SECOND + packed * (1.0 - packed / size.max(1.0)) / MOVED_PER_SECOND,
    };
    Duration::from_secs_f64(SECONDS_PER_JOB + seconds.max(0.0))
}

/// Dead space that the task leaves in a table.
pub struct Kept {
    pub table: String,
    pub bytes: i64,
    /// Whole sentences.
    pub why: String,
}

pub struct Plan {
    pub candidates: VecDeque<Candidate>,
    /// A file that would lose less is left alone.
    pub least_gain: i64,
    /// Largest first.
    pub kept: Vec<Kept>,
    unknown_tables: Option<String>,
}

impl Plan {
    /// Vacuum writes every page of an index that it cleans. Where nearly all entries are dead, a new index is less to
    /// write, and leaves vacuum nothing to clean. But a rebuild can be neither slowed nor continued, so this is for a
    /// call that runs to its end.
    pub fn rebuild_early(&mut self) {
        if space::is_tight() {
            return;
        }
        let mut waiting = std::mem::take(&mut self.candidates);
        while let Some(next) = waiting.pop_front() {
            let Survey { size, unvacuumed, .. } = next.survey;
            if next.part.kind == Kind::Heap && next.priority_bytes > 0 && size - unvacuumed <= size / EARLY_LIVE_DIVISOR
            {
                let indexes = waiting.iter_mut().filter(|index| index.part.heap == next.part.oid);
                for index in indexes.filter(|index| !index.part.is_opaque && index.gain >= size / EARLY_GAIN_DIVISOR) {
                    self.candidates.push_back(Candidate { is_early: true, ..index.clone() });
                    index.gain = 0;
                }
            }
            self.candidates.push_back(next);
        }
    }

    /// Sentences on what is left alone.
    pub fn notes(&self) -> String {
        let (named, others) = self.kept.split_at(self.kept.len().min(TABLES_NAMED));
        let describe = |kept: &Kept| format!("About {} stay in {}. {}", words::bytes(kept.bytes), kept.table, kept.why);
        let mut notes: Vec<_> = named.iter().map(describe).collect();
        if !others.is_empty() {
            let bytes = words::bytes(others.iter().map(|kept| kept.bytes).sum());
            let tables = words::count(others.len() as i64, "more table");
            notes.push(format!("About {bytes} stay in {tables}; see prune_report()."));
        }
        words::sentences(notes.iter().chain(&self.unknown_tables))
    }
}

/// Makes a plan, a table at a time.
pub struct Planner {
    unseen: VecDeque<(Oid, String)>,
    pub surveyor: Surveyor,
    commits: Commits,
    small_gain: i64,
    total_bytes: i64,
    /// The parts of each table, in the order of work.
    tables: Vec<Vec<Candidate>>,
    /// Bytes by table and reason.
    kept: BTreeMap<(String, String), i64>,
}

impl Planner {
    pub fn new(synapse: &Synapse, commits: Commits) -> Self {
        let covered = choice::covered_tables(synapse).into_iter().map(|(oid, name)| (oid, synapse.qualified(&name)));
        Self {
            unseen: covered.chain(parts::own_tables()).collect(),
            surveyor: Surveyor::new(if commits == Commits::Caller { QUICK } else { THOROUGH }),
            commits,
            small_gain: small_gain(),
            total_bytes: 0,
            tables: Vec::new(),
            kept: BTreeMap::new(),
        }
    }

    pub fn next_table(&mut self) -> Option<(Oid, Item)> {
        self.unseen.pop_front().map(|(table, name)| (table, Item::Table(name)))
    }

    pub fn look_at(&mut self, table: Oid, synapse: &Synapse) {
        let mut parts = parts::of_table(table, self.small_gain);
        parts.retain(|part| !(part.is_ours && part.kind == Kind::Index));
        // Moving long values bloats the heap, and moving rows bloats the indexes.
        parts.sort_by_key(|part| (part.kind != Kind::Toast, part.kind != Kind::Heap));
        let mut candidates: Vec<Candidate> = Vec::new();
        for part in parts {
            self.total_bytes += part.bytes;
            let may_get_bloated = candidates.iter().any(|earlier| earlier.may_move);
            candidates.extend(self.consider(part, may_get_bloated, synapse));
        }
        self.tables.push(candidates);
    }

    fn consider(&mut self, part: Part, may_get_bloated: bool, synapse: &Synapse) -> Option<Candidate> {
        if part.bytes < self.small_gain && !may_get_bloated {
            return None;
        }
        let (survey, cached) = self.survey(&part);
        let small_gain = self.small_gain;
        let if_large_enough = |bytes: i64| if survey.is_worth(bytes, small_gain) { bytes } else { 0 };
        if if_large_enough(survey.slack.max(survey.unvacuumed)) == 0 && !may_get_bloated {
            return None;
        }
        if let Some(refusal) = part.refusal(synapse) {
            self.keep(&part, if_large_enough(survey.slack), refusal);
            return None;
        }

        let obstacle = if part.kind == Kind::Index { None } else { part.obstacle() };
        let may_move = part.kind != Kind::Index && obstacle.is_none();
        let (mut cut, mut priority_bytes) = (survey.slack, survey.slack);
        if part.kind != Kind::Index {
            priority_bytes = Shrink::priority_bytes(&survey, may_move);
        }
        if let Some(obstacle) = obstacle {
            cut = if part.may_truncate() { survey.empty_end } else { 0 };
            self.keep(&part, if_large_enough(survey.slack - cut), format!("Its rows are not moved: {obstacle}."));
        }
        if may_move && if_large_enough(priority_bytes - cached.residual) == 0 {
            self.keep(
                &part,
                if_large_enough(priority_bytes),
                "The last run could not pack its rows any tighter.".into(),
            );
        }
        priority_bytes = if_large_enough(priority_bytes - cached.residual);

        // A SQL call shrinks even a file that will grow back, and so does the worker on a nearly full disk.
        let skips_regrown = self.commits == Commits::Worker && !space::is_tight();
        if skips_regrown && priority_bytes > 0 && if_large_enough(priority_bytes - cached.regrown) == 0 {
            let why = "It grew back after it was last shrunk, so the worker leaves it; CALL prune_all() shrinks it.";
            self.keep(&part, priority_bytes, why.into());
            priority_bytes = 0;
        }
        let gain = if priority_bytes > 0 { if_large_enough(cut - cached.residual) } else { 0 };
        let is_useful = priority_bytes > 0 || (may_get_bloated && (may_move || part.kind == Kind::Index));
        is_useful.then_some(Candidate { part, survey, may_move, is_early: false, priority_bytes, gain })
    }

    fn survey(&mut self, part: &Part) -> (Survey, cache::CachedEstimate) {
        let cached = cache::read(part);
        // A SQL call samples again, since the statistics that tell whether the cache is stale arrive late.
        if self.commits == Commits::Worker
            && let Some(survey) = cached.current
        {
            return (survey, cached);
        }
        let survey = cached.survey_afresh(part, &mut self.surveyor);
        let must_be_remembered = part.is_opaque && survey.is_worth(survey.slack - cached.residual, self.small_gain);
        if self.commits == Commits::Worker || (self.commits == Commits::Procedure && must_be_remembered) {
            cache::write(part, &survey, cached.residual);
        }
        (survey, cached)
    }

    fn keep(&mut self, part: &Part, bytes: i64, why: String) {
        if bytes > 0 && !part.is_ours {
            *self.kept.entry((part.table_name.clone(), why)).or_default() += bytes;
        }
    }

    fn least_gain(&self) -> i64 {
        let min_size = settings::RECLAIM_MIN_SIZE.get();
        let gains = || self.tables.iter().flatten().map(|candidate| candidate.gain);
        let small_gains: i64 = gains().filter(|&gain| gain < min_size).sum();
        let staying = self.total_bytes - gains().sum::<i64>();
        let least_sum = staying * settings::RECLAIM_MIN_PERCENT.get() / 100 / SMALL_GAINS_SHARE_DIVISOR;
        if small_gains >= min_size.max(least_sum) { self.small_gain } else { min_size }
    }

    pub fn finish(self, synapse: &Synapse) -> Plan {
        let least_gain = self.least_gain();
        let mut tables = self.tables;
        for candidates in &mut tables {
            let mut gets_bloated = false;
            candidates.retain(|candidate| {
                let is_due = gets_bloated || candidate.priority_bytes >= least_gain;
                gets_bloated |= is_due && candidate.may_move;
                is_due
            });
        }

        let kept = self.kept.into_iter().map(|((table, why), bytes)| Kept { table, bytes, why });
        let mut kept: Vec<_> = kept.filter(|kept| kept.bytes >= least_gain).collect();
        kept.sort_by_key(|kept| Reverse(kept.bytes));
        Plan { candidates: in_order(tables), least_gain, kept, unknown_tables: choice::unknown_tables(synapse) }
    }
}

/// The table with the largest gain first. On a nearly full disk, what needs the least room: first the tables, which
/// make room for the rebuilds, and of each kind the smallest.
fn in_order(mut tables: Vec<Vec<Candidate>>) -> VecDeque<Candidate> {
    let room_needed = tables.iter().flatten().map(Candidate::room_needed).max().unwrap_or(0);
    if !space::is_tight() && space::headroom() >= room_needed {
        tables.sort_by_key(|parts| Reverse(parts.iter().map(|candidate| candidate.gain).sum::<i64>()));
        return tables.into_iter().flatten().collect();
    }
    tables.sort_by_key(|parts| parts.iter().map(|candidate| candidate.survey.packed()).sum::<i64>());
    let mut candidates: Vec<_> = tables.into_iter().flatten().collect();
    candidates.sort_by_key(|candidate| (candidate.part.kind == Kind::Index, candidate.room_needed()));
    candidates.into()
}
