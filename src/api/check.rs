//! `prune_check()`, and the calls that prove that state stays the same.

use pgrx::prelude::*;

use crate::doctor::baseline;
use crate::outcome::{Finding, OrRaise};
use crate::pg::report::required;
use crate::synapse::Synapse;
use crate::synapse::digest::StateReader;
use crate::{doctor, worker};

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_check(
    thorough: Option<bool>,
) -> TableIterator<
    'static,
    (name!(name, &'static str), name!(severity, &'static str), name!(detail, String), name!(hint, Option<String>)),
> {
    let thorough = required("thorough", thorough, "Give true or false.");
    super::require_current_install();
    Synapse::locate().iter().for_each(super::require_owner);
    let mut findings = doctor::examine(thorough);
    findings.push(match worker::state::current().problem {
        Some(problem) => Finding::warning("worker", problem.cause + ".", problem.remedy),
        None => Finding::ok("worker", "The background worker serves this database."),
    });
    findings.sort_by_key(|finding| finding.severity);
    TableIterator::new(findings.into_iter().map(|found| (found.name, found.severity.name(), found.detail, found.hint)))
}

#[pg_extern(sql = false)]
fn prune_state_digest(room_id: Option<&str>, before: Option<TimestampWithTimeZone>) -> String {
    let room = required("room_id", room_id, "Give a room's id, as '!abc:example.org'.");
    let synapse = super::synapse_of_caller();
    let room = super::room_id(&synapse, room);
    StateReader::open(&synapse).and_then(|reader| reader.digest(&room, before.map(Into::into))).or_raise()
}

#[pg_extern(sql = false)]
fn prune_baseline(fcinfo: pg_sys::FunctionCallInfo) {
    super::synapse_of_caller();
    super::as_procedure(fcinfo, "prune_baseline()", "Send it on its own, with autocommit on.", baseline::record);
}

#[pg_extern(sql = false)]
fn prune_verify() -> TableIterator<'static, (name!(room_id, String), name!(status, &'static str), name!(detail, String))>
{
    let rooms = baseline::compare(&super::synapse_of_caller());
    TableIterator::new(rooms.into_iter().map(|room| (room.room.clone(), room.status().name(), room.detail())))
}
