//! Decides which tables and indexes are worth working on, and in which order.

use std::collections::{BTreeSet, VecDeque};

use super::cache;
use super::parts::{self, Kind, Part};
use super::shrink::Shrink;
use super::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::outcome::Item;
use crate::pg::Oid;
use crate::pg::transaction::Commits;
use crate::synapse::Synapse;
use crate::tasks::Batch;
use crate::{settings, words};

pub struct Candidate {
    pub part: Part,
    survey: Survey,
    pub may_move: bool,
}

pub struct Plan {
    unseen: VecDeque<(Oid, String)>,
    surveyor: Surveyor,
    commits: Commits,
    candidates: Vec<Candidate>,
    /// What the candidates would give back.
    pub bytes: i64,
    /// Sentences on what is left alone.
    pub notes: BTreeSet<String>,
}

impl Plan {
    pub fn new(synapse: &Synapse, commits: Commits) -> Self {
        Self {
            unseen: parts::covered(synapse).into(),
            surveyor: Surveyor::new(if commits == Commits::Caller { QUICK } else { THOROUGH }),
            commits,
            candidates: Vec::new(),
            bytes: 0,
            notes: parts::unknown_tables(synapse).into_iter().collect(),
        }
    }

    /// Looks at one more table. Returns false when none is left.
    pub fn advance(&mut self, batch: &Batch, synapse: &Synapse) -> bool {
        let Some((table, name)) = self.unseen.pop_front() else { return false };
        let item = Item::Table(name);
        if !batch.is_set_aside(&item) {
            batch.work_on(Some(item));
            for part in parts::of_table(table, settings::RECLAIM_MIN_SIZE.get()) {
                if !(part.is_ours && part.kind == Kind::Index) {
                    self.consider(part, synapse);
                }
            }
            batch.work_on(None);
        }
        true
    }

    fn consider(&mut self, part: Part, synapse: &Synapse) {
        let cached = cache::read(&part);
        // A call looks afresh, since the counts of changes that vouch for a cached arrive late.
        let survey = cached.current.filter(|_| self.commits == Commits::Worker).unwrap_or_else(|| {
            let survey = self.surveyor.survey(&part);
            if self.commits == Commits::Worker {
                cache::write(&part, &survey, cached.stubborn);
            }
            survey
        });
        let is_worth = |bytes| survey.is_worth(bytes - cached.stubborn);
        let table_shrinks = self.candidates.iter().any(|each| each.part.oid == part.table && each.may_move);
        if !(is_worth(survey.slack.max(survey.unvacuumed)) || (table_shrinks && part.kind == Kind::Index)) {
            return;
        }
        if let Some(refusal) = part.refusal(synapse) {
            self.notes.insert(refusal);
            return;
        }
        let obstacle = if part.kind == Kind::Index { None } else { part.obstacle() };
        let may_move = obstacle.is_none();
        let cut = match may_move {
            true => survey.slack,
            false if part.may_truncate() => survey.empty_end,
            false => 0,
        };
        if let Some(obstacle) = obstacle.filter(|_| !part.is_ours && survey.is_worth(survey.slack - cut)) {
            let (bytes, name) = (words::bytes(survey.slack - cut), &part.table_name);
            self.notes
                .insert(format!("About {bytes} stay in {name} for new rows. Its rows are not moved: {obstacle}."));
        }
        if part.kind == Kind::Index || is_worth(Shrink::promise(&survey, may_move)) {
            self.bytes += if is_worth(cut) { cut } else { 0 };
            self.candidates.push(Candidate { part, survey, may_move });
        }
    }

    /// Tables before indexes, which moving rows would spoil again; of each, first those that need the least room.
    pub fn take_candidates(&mut self) -> VecDeque<Candidate> {
        self.candidates.sort_by_key(|each| (each.part.kind == Kind::Index, each.survey.packed()));
        std::mem::take(&mut self.candidates).into()
    }
}
