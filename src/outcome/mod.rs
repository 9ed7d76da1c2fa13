//! The one type that says what came of some work, from the check that finds a hindrance to the user who reads of it.
//!
//! Each function in [`reasons`] makes one kind of [`Outcome`]. Its name is the stable code that users see.

mod finding;
pub mod reasons;

pub use finding::{Finding, Severity};

use std::cell::RefCell;
use std::collections::HashSet;

use crate::pg::Timestamp;
use crate::pg::report::Code;
use crate::pg::transaction::Caught;
use crate::words;

/// Past this many outcomes with one reason, the others are only counted.
const SHOWN_PER_REASON: usize = 3;

thread_local! {
    /// The server's error has no place for our code, so [`From<Caught>`] finds the outcome here again.
    static LAST_RAISED: RefCell<Option<Outcome>> = const { RefCell::new(None) };
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Off,
    Done,
    More,
    Waiting,
    Refused,
    Failed,
}

impl Status {
    pub const ALL: [Self; 6] = [Self::Done, Self::More, Self::Waiting, Self::Off, Self::Refused, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::More => "more",
            Self::Waiting => "waiting",
            Self::Off => "off",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

/// What can be set aside while the rest of a task goes on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    Room(String),
    /// With its indexes. The name has its schema, and is quoted.
    Table(String),
    Stream(&'static str),
}

impl std::fmt::Display for Item {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Room(room) => write!(formatter, "room {room}"),
            Self::Table(table) => write!(formatter, "table {table}"),
            Self::Stream(stream) => write!(formatter, "stream {stream}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// What the run's status becomes, unless something worse happens.
    pub status: Status,
    pub reason: &'static str,
    /// Without one, it concerns the whole task.
    pub item: Option<Item>,
    /// A sentence without its full stop.
    pub cause: String,
    /// Whole sentences, or nothing.
    pub remedy: String,
    /// The server's own error, with its SQLSTATE and detail.
    pub error: Option<Caught>,
    /// When it is worth trying again, if that is known.
    pub until: Option<Timestamp>,
}

impl Outcome {
    pub fn about(self, item: Item) -> Self {
        Self { item: Some(item), ..self }
    }

    /// For a cause that does not name the item.
    pub fn blamed_on(self, item: Item) -> Self {
        Self { cause: format!("Set {item} aside. {}", self.cause), ..self }.about(item)
    }

    /// The cause as it was before [`Self::blamed_on`], if that was called.
    fn cause_without_blame(&self) -> Option<&str> {
        self.cause.strip_prefix(&format!("Set {} aside. ", self.item.as_ref()?))
    }

    pub fn until(self, until: Option<Timestamp>) -> Self {
        Self { until, ..self }
    }

    /// Somebody else was in the way, and the same work may succeed later.
    pub fn is_contention(&self) -> bool {
        self.error.as_ref().is_some_and(Caught::is_contention)
    }

    /// Whether the same work might succeed on other rows.
    pub fn is_about_rows(&self) -> bool {
        self.error.as_ref().is_none_or(|error| error.is_about_rows() && self.status != Status::Refused)
    }

    pub fn sentence(&self) -> String {
        self.sentence_with(&self.cause, &self.remedy)
    }

    fn sentence_with(&self, cause: &str, remedy: &str) -> String {
        let detail = self.error.as_ref().and_then(|error| error.detail.as_deref());
        words::sentences([format!("{cause}.").as_str(), detail.unwrap_or_default(), remedy])
    }

    /// For code that has no status to put it in. If the error is caught, it becomes this outcome again.
    pub fn raise(self) -> ! {
        let error = self.error.clone();
        self.raise_error(error, Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE)
    }

    pub fn raise_as(self, code: Code) -> ! {
        self.raise_error(None, code)
    }

    fn raise_error(self, error: Option<Caught>, code: Code) -> ! {
        let own = || Caught { code, message: self.cause.clone(), detail: None, hint: Some(self.remedy.clone()) };
        let error = error.unwrap_or_else(own);
        LAST_RAISED.set(Some(Self { error: Some(error.clone()), ..self }));
        error.raise()
    }
}

impl From<Caught> for Outcome {
    fn from(error: Caught) -> Self {
        let is_same = |raised: &Caught| raised.code == error.code && raised.message == error.message;
        let raised =
            LAST_RAISED.with_borrow(|last| last.clone().filter(|last| last.error.as_ref().is_some_and(is_same)));
        if let Some(outcome) = raised {
            return outcome;
        }
        let outcome = match error.code {
            _ if error.is_contention() => reasons::rows_locked(),
            Code::ERRCODE_DISK_FULL => reasons::disk_full(&error.message),
            Code::ERRCODE_CONNECTION_FAILURE => reasons::main_unreachable(&error.message),
            Code::ERRCODE_INDEX_CORRUPTED => {
                let remedy = error.hint.clone().unwrap_or_else(|| "REINDEX it.".into());
                Self { cause: error.message.clone(), remedy, ..reasons::damaged_index("", "") }
            }
            _ => reasons::server_error(&error.message, error.sqlstate(), error.hint.as_deref().unwrap_or_default()),
        };
        Self { error: Some(error), ..outcome }
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> T;
}

impl<T> OrRaise<T> for Result<T, Outcome> {
    fn or_raise(self) -> T {
        self.unwrap_or_else(|outcome| outcome.raise())
    }
}

/// All that has hindered one run.
#[derive(Clone, Default)]
pub struct Outcomes {
    /// Worst first.
    shown: Vec<Outcome>,
    omitted: i64,
    set_aside: HashSet<Item>,
}

impl Outcomes {
    pub fn add(&mut self, outcome: Outcome) {
        let is_new_item = outcome.item.clone().is_some_and(|item| self.set_aside.insert(item));
        let alike: Vec<_> = self.shown.iter().filter(|shown| shown.reason == outcome.reason).collect();
        if alike.iter().any(|shown| shown.cause == outcome.cause) {
            return;
        }
        if alike.len() >= SHOWN_PER_REASON {
            self.omitted += i64::from(is_new_item || outcome.item.is_none());
            return;
        }
        let place = self.shown.partition_point(|shown| shown.status >= outcome.status);
        self.shown.insert(place, outcome);
    }

    pub fn worst(&self) -> Option<&Outcome> {
        self.shown.first()
    }

    /// Waiting ends by itself, unless it is for disk space.
    pub fn needs_attention(&self) -> bool {
        let lacks_space = |outcome: &Outcome| matches!(outcome.reason, "low_disk_space" | "no_room");
        self.shown.iter().any(|outcome| outcome.status != Status::Waiting || lacks_space(outcome))
    }

    /// Whether it would say the same as `other`, but for figures that change from one moment to the next.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Outcome, &Outcome)| {
            a.reason == b.reason && (a.cause == b.cause || matches!(a.reason, "other_clients" | "low_disk_space"))
        };
        self.shown.len() == other.shown.len() && self.shown.iter().zip(&other.shown).all(is_same)
    }

    pub fn is_set_aside(&self, item: &Item) -> bool {
        self.set_aside.contains(item)
    }

    /// The soonest time at which one of them is worth trying again.
    pub fn until(&self) -> Option<Timestamp> {
        self.shown.iter().filter_map(|outcome| outcome.until).min()
    }

    /// The same without its list of items, which can be long.
    pub fn abridged(&self) -> Self {
        Self { shown: self.shown.clone(), omitted: self.omitted, set_aside: HashSet::new() }
    }

    /// A cause that several items share is given once, and so is a remedy that several causes share.
    pub fn sentences(&self) -> String {
        let mut by_cause: Vec<Vec<&Outcome>> = Vec::new();
        for outcome in &self.shown {
            let cause = outcome.cause_without_blame();
            match by_cause.iter_mut().find(|alike| cause.is_some() && alike[0].cause_without_blame() == cause) {
                Some(alike) => alike.push(outcome),
                None => by_cause.push(vec![outcome]),
            }
        }
        let mut sentences = Vec::new();
        for (place, alike) in by_cause.iter().enumerate() {
            let first = alike[0];
            let items: Vec<_> = alike.iter().flat_map(|outcome| &outcome.item).map(Item::to_string).collect();
            let shared = first.cause_without_blame().map(|cause| format!("Set {} aside. {cause}", items.join(", ")));
            let is_repeated = by_cause.get(place + 1).is_some_and(|next| next[0].remedy == first.remedy);
            let remedy = if is_repeated { "" } else { &first.remedy };
            sentences.push(first.sentence_with(shared.as_ref().unwrap_or(&first.cause), remedy));
        }
        if self.omitted > 0 {
            sentences.push(format!("The same goes for {} more.", words::number(self.omitted)));
        }
        words::sentences(sentences)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_comes_first_and_many_alike_are_counted() {
        let mut outcomes = Outcomes::default();
        for room in ["a", "a", "b", "c", "d", "d", "e"] {
            outcomes.add(reasons::damaged_room(room).about(Item::Room(room.into())));
        }
        outcomes.add(reasons::disk_full("no room"));
        assert_eq!(outcomes.worst().map(|worst| worst.reason), Some("disk_full"));
        assert!(outcomes.is_set_aside(&Item::Room("e".into())));
        assert!(outcomes.sentences().ends_with("The same goes for 2 more."));
    }

    #[test]
    fn a_cause_and_a_remedy_are_given_once() {
        let mut outcomes = Outcomes::default();
        for name in ["a", "b"] {
            outcomes.add(reasons::other_runner().about(Item::Table(name.into())));
            outcomes.add(reasons::disk_full("full").blamed_on(Item::Table(name.into())));
            outcomes.add(reasons::damaged_room(name).about(Item::Room(name.into())));
        }
        let said = outcomes.sentences();
        for once in
            ["already being run", "Set table a, table b aside", "undone: full", "room a", "room b", "See prune_check"]
        {
            assert_eq!(said.matches(once).count(), 1, "{once} in {said}");
        }
    }
}
