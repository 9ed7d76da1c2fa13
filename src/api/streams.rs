//! The calls for outside readers of the streams: positions, holds and gaps.

use std::time::{Duration, Instant};

use pgrx::prelude::*;

use crate::outcome::OrRaise;
use crate::pg::report::{self, Code, bad_argument, fail, required};
use crate::pg::{DAY, Timestamp, hooks, server, transaction};
use crate::synapse::Synapse;
use crate::synapse::streams::{CACHE_TABLE, STREAMS, SYNAPSE_CACHE_RETENTION, Stream};
use crate::tasks::common::holds::{self, Hold};
use crate::tasks::streams::{positions, pruned};
use crate::words;

const MAX_NAME_BYTES: usize = 200;
const MAX_HOLDS: i64 = 1000;
const LONGEST_HOLD: Duration = DAY.saturating_mul(3650);
/// The calling statement keeps its snapshot, which holds vacuum back.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(100);

#[pg_extern(sql = false)]
fn prune_wait_for(stream: Option<&str>, writer: Option<&str>, id: Option<i64>, timeout: Option<Interval>) -> bool {
    let synapse = super::synapse();
    let stream = known_stream(&synapse, stream);
    let target = ordinal(stream, id);
    let timeout = super::limited_duration("timeout", timeout, "10 seconds", LONGEST_WAIT);
    holds::require_fresh_snapshots().or_raise();
    let (start, mut pause) = (Instant::now(), FIRST_POLL);
    loop {
        let position = holding_no_locks(|| known_writer(&synapse, stream, writer).1);
        if position.is_some_and(|position| stream.ordinal(position) >= target) {
            return true;
        }
        match timeout.checked_sub(start.elapsed()) {
            Some(left) => server::sleep(pause.min(left)),
            None => return false,
        }
        pause = SLOWEST_POLL.min(pause * 2);
    }
}

/// Reads in a subtransaction that is rolled back, which frees its locks. `None` if a table is locked just now.
fn holding_no_locks<T>(read: impl FnOnce() -> T) -> Option<T> {
    match transaction::rolled_back(read) {
        Err(error) if !error.is_contention() => error.raise(),
        value => value.ok(),
    }
}

#[pg_extern(sql = false)]
fn prune_has_gap(stream: Option<&str>, writer: Option<&str>, stream_id: Option<i64>) -> bool {
    let synapse = super::synapse();
    let stream = known_stream(&synapse, stream);
    let (position, (writer, _)) = (ordinal(stream, stream_id), known_writer(&synapse, stream, writer));
    pruned::highest(&synapse, stream, Some(&writer)).or_raise().is_some_and(|lost| lost > position)
}

#[pg_extern(sql = false)]
fn prune_hold(
    name: Option<&str>,
    stream: Option<&str>,
    stream_id: Option<i64>,
    expires_in: Option<Interval>,
) -> Option<TimestampWithTimeZone> {
    let (synapse, name) = (super::synapse(), hold_name(name));
    let stream = known_stream(&synapse, stream);
    let position = ordinal(stream, stream_id);
    let lasts = super::limited_duration("expires_in", expires_in, "1 day", LONGEST_HOLD);
    if lasts.is_zero() {
        bad_argument("expires_in must be more than zero", "To end a hold, call prune_release().");
    }
    holds::require_fresh_snapshots().or_raise();
    let hold = Hold { name: name.into(), stream_id: stream.id(position), expires_at: Timestamp::now() + lasts };
    if holds::take(stream, &hold) > MAX_HOLDS {
        let message = format!("there can be at most {MAX_HOLDS} holds");
        fail(Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED, message, "Release some: prune_holds lists them.");
    }
    let lost = pruned::highest(&synapse, stream, None).or_raise();
    if let Some(lost) = lost.filter(|&lost| lost > position && hooks::guard("hold_on_pruned")).map(|l| stream.id(l)) {
        bad_argument(
            format!("stream {} is already pruned up to {lost}, past position {}", stream.name, hold.stream_id),
            format!("A hold can begin at {lost} or later. A reader that is further behind has to start afresh."),
        );
    }
    if stream.name == CACHE_TABLE.stream.name && lasts > SYNAPSE_CACHE_RETENTION {
        report::warn(
            "Synapse itself removes cache invalidations after 7 days, whatever is held",
            "Read them sooner, and ask prune_has_gap() after a long pause.",
        );
    }
    hold.expires_at.into_timestamp()
}

#[pg_extern(sql = false)]
fn prune_release(name: Option<&str>) -> bool {
    super::require_current_install();
    let name = hold_name(name);
    holds::release(name) || {
        report::warn(format!("there is no hold \"{name}\""), "It may have expired. prune_holds lists the holds.");
        false
    }
}

fn known_stream(synapse: &Synapse, name: Option<&str>) -> &'static Stream {
    let exists = |stream: &&Stream| holding_no_locks(|| synapse.sequence_value(stream.sequence)) != Some(None);
    name.and_then(Stream::named).filter(exists).unwrap_or_else(|| {
        let names: Vec<_> = STREAMS.iter().copied().filter(exists).map(|stream| stream.name).collect();
        let hint = format!("The streams are: {}.", names.join(", "));
        bad_argument(format!("there is no stream \"{}\"", words::shortened(required("stream", name, &hint))), hint)
    })
}

/// The writer and its position.
fn known_writer(synapse: &Synapse, stream: &Stream, name: Option<&str>) -> (String, i64) {
    let mut known = positions::known(synapse, stream).or_raise();
    name.and_then(|name| known.remove_entry(name)).unwrap_or_else(|| {
        let hint = match known.into_keys().collect::<Vec<_>>().as_slice() {
            [] => "Nobody has written to this stream yet.".to_owned(),
            names => format!("Its writers are: {}.", names.join(", ")),
        };
        let name = words::shortened(required("writer", name, &hint));
        bad_argument(format!("stream {} has no writer \"{name}\"", stream.name), hint)
    })
}

fn ordinal(stream: &Stream, id: Option<i64>) -> i64 {
    let way = if stream.downward { "down" } else { "up" };
    let hint = format!("The ids of {} go {way} from zero. prune_positions shows where each writer is.", stream.name);
    let ordinal = stream.ordinal(required("stream_id", id, &hint));
    if ordinal < 0 {
        bad_argument("stream_id has the wrong sign", hint);
    }
    ordinal
}

fn hold_name(name: Option<&str>) -> &str {
    let hint = "Name the hold after its reader, as 'search-indexer'.";
    let name = required("name", name, hint);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        bad_argument(format!("a hold's name has from 1 to {MAX_NAME_BYTES} bytes"), hint);
    }
    name
}
