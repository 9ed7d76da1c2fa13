//! The SQL-callable functions: arguments in, rows out.
//!
//! `sql/install/` declares each one, as `'MODULE_PATHNAME', '<name>_wrapper'`. None is STRICT, so every argument is an
//! `Option`: a NULL gets a message, not a silent no-op.

mod check;
mod metrics;
mod prune;
mod publications;
mod reports;
mod status;
mod stream_views;
mod streams;
mod undo;
mod update;
mod worker;

use std::time::Duration;

use pgrx::datum::Interval;
use pgrx::pg_sys;

use crate::engine::{self, Install};
use crate::outcome::OrRaise;
use crate::pg::report::{Code, bad_argument, fail, notice, required};
use crate::pg::{server, transaction};
use crate::synapse::Synapse;
use crate::words;

/// Matrix's own limit on a room id.
const MAX_ROOM_ID_BYTES: usize = 255;

/// Our tables must be the ones that this library knows.
fn require_current_install() {
    if let Install::Outdated(refusal) = engine::installed() {
        refusal.raise();
    }
}

/// Synapse's tables, for a call that needs no rights on them.
fn synapse() -> Synapse {
    require_current_install();
    Synapse::locate().or_raise()
}

/// Synapse's tables, for a call that is only for those who could read and change them anyway.
fn synapse_of_caller() -> Synapse {
    let synapse = synapse();
    require_owner(&synapse);
    synapse
}

fn require_owner(synapse: &Synapse) {
    if let Err(refusal) = synapse.check_caller(server::current_role()) {
        refusal.raise_as(Code::ERRCODE_INSUFFICIENT_PRIVILEGE);
    }
}

/// Runs the body of a procedure that commits as it goes.
fn as_procedure<T>(call: pg_sys::FunctionCallInfo, name: &str, hint: &str, work: impl FnOnce() -> T) -> T {
    transaction::as_procedure(call, work).unwrap_or_else(|| {
        let message = format!("{name} commits as it goes, so it cannot run inside a transaction block");
        fail(Code::ERRCODE_INVALID_TRANSACTION_TERMINATION, message, hint)
    })
}

/// An interval that may not be negative. A month counts as 30 days.
fn duration(name: &str, interval: Interval, example: &str) -> Duration {
    match u128::try_from(interval.as_micros()) {
        Ok(micros) => Duration::from_micros(u64::try_from(micros).unwrap_or(u64::MAX)),
        Err(_) => {
            bad_argument(format!("{name} must not be negative"), format!("Give a length of time, as '{example}'."))
        }
    }
}

/// The same for one that is required, and has a limit.
fn limited_duration(name: &str, value: Option<Interval>, example: &str, longest: Duration) -> Duration {
    let hint = format!("Give a length of time, as '{example}'.");
    let duration = duration(name, required(name, value, &hint), example);
    if duration > longest {
        bad_argument(format!("{name} must be at most {}", words::duration(longest)), hint);
    }
    duration
}

fn interval(duration: Duration) -> Interval {
    Interval::from_micros(i64::try_from(duration.as_micros()).unwrap_or(i64::MAX))
}

/// The id of a room that is given by its id or an alias.
fn room_id(synapse: &Synapse, typed: &str) -> String {
    let hint = "Give a room's id, as '!abc:example.org', or its alias, as '#hall:example.org'. prune_rooms() lists \
                the ids. To remove what a purged room has left behind, run without room.";
    let room = typed.trim_matches(|letter: char| letter.is_whitespace() || "'\",".contains(letter));
    if room.len() > MAX_ROOM_ID_BYTES {
        bad_argument(format!("a room id has at most {MAX_ROOM_ID_BYTES} bytes"), hint);
    }
    let found = match room.starts_with('#') {
        true => synapse.rooms_with_alias(room),
        false => Vec::from_iter(synapse.has_room(room).or_raise().then(|| room.to_owned())),
    };
    match found.as_slice() {
        [] => bad_argument(format!("there is no room \"{room}\""), hint),
        [only] => {
            if only != room {
                notice(format!("{room} is the room {only}"));
            }
            only.clone()
        }
        several => {
            bad_argument(format!("several rooms claim the alias \"{room}\": {}", several.join(", ")), "Give the id.")
        }
    }
}
