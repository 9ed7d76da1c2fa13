//! Decides which tables and indexes are worth working on, and in which order.

use std::collections::{BTreeSet, VecDeque};

use super::cache;
use super::parts::{self, Kind, Part};
use super::shrink::Shrink;
use super::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::pg::transaction::Commits;
use crate::synapse::Synapse;
use crate::words;

pub struct Item {
    pub part: Part,
    survey: Survey,
    pub may_move: bool,
}

pub struct Plan {
    unseen: VecDeque<Part>,
    surveyor: Surveyor,
    commits: Commits,
    items: Vec<Item>,
    /// What the items would give back.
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
            items: Vec::new(),
            bytes: 0,
            notes: parts::unknown_tables(synapse).into_iter().collect(),
        }
    }

    /// Looks at one more part. Returns false when none is left.
    pub fn advance(&mut self, synapse: &Synapse) -> bool {
        self.unseen.pop_front().map(|part| self.consider(part, synapse)).is_some()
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
        let table_shrinks = self.items.iter().any(|item| item.part.oid == part.table && item.may_move);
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
            self.items.push(Item { part, survey, may_move });
        }
    }

    /// Tables before indexes, which moving rows would spoil again; of each, first those that need the least room.
    pub fn take_items(&mut self) -> VecDeque<Item> {
        self.items.sort_by_key(|item| (item.part.kind == Kind::Index, item.survey.packed()));
        std::mem::take(&mut self.items).into()
    }
}
