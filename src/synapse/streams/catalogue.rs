//! The list of streams and their tables. A table that a release of Synapse lacks is skipped.

use std::time::Duration;

use super::Policy::{LeftToSynapse, Never, Prune};
use super::{Dating, InboundLog, Policy, Rule, Stream, StreamTable};
use crate::pg::DAY;

const fn stream(name: &'static str, sequence: &'static str) -> Stream {
    Stream { name, sequence, downward: false, has_positions: true }
}

macro_rules! streams {
    ($($constant:ident = $stream:expr;)*) => {
        $(const $constant: &Stream = &$stream;)*
        pub const STREAMS: &[&Stream] = &[$($constant),*];
    };
}

streams! {
    CACHES = Stream { has_positions: false, ..stream("caches", "cache_invalidation_stream_seq") };
    EVENTS = stream("events", "events_stream_seq");
    BACKFILL = Stream { downward: true, ..stream("backfill", "events_backfill_stream_seq") };
    UN_PARTIAL_STATED_EVENTS = stream("un_partial_stated_event_stream", "un_partial_stated_event_stream_sequence");
    UN_PARTIAL_STATED_ROOMS = stream("un_partial_stated_room_stream", "un_partial_stated_room_stream_sequence");
    PUSHERS = stream("pushers", "pushers_sequence");
    PUSH_RULES = stream("push_rules_stream", "push_rules_stream_sequence");
    PRESENCE = stream("presence_stream", "presence_stream_sequence");
    RECEIPTS = stream("receipts", "receipts_sequence");
    ACCOUNT_DATA = stream("account_data", "account_data_sequence");
    TO_DEVICE = stream("to_device", "device_inbox_sequence");
    DEVICE_LISTS = stream("device_lists_stream", "device_lists_sequence");
    SIGNING_KEYS =
        Stream { has_positions: false, ..stream("e2e_cross_signing_keys", "e2e_cross_signing_keys_sequence") };
    THREADS = stream("thread_subscriptions", "thread_subscriptions_sequence");
    STICKY_EVENTS = stream("sticky_events", "sticky_events_sequence");
    PROFILES = stream("profile_updates", "profile_updates_sequence");
    QUARANTINED_MEDIA = stream("quarantined_media", "quarantined_media_id_seq");
}

const fn table(name: &'static str, stream: &'static Stream, policy: Policy, reason: &'static str) -> StreamTable {
    StreamTable { name, stream, id: "stream_id", policy, reason }
}

const fn with_id(id: &'static str, table: StreamTable) -> StreamTable {
    StreamTable { id, ..table }
}

const fn rule(task: &'static str, dating: Dating) -> Rule {
    Rule { task, on_by_default: true, dating, superseded_per: &[], min_retention: Duration::ZERO }
}

const fn superseded(task: &'static str, dating: Dating, per: &'static [&'static str]) -> Rule {
    Rule { superseded_per: per, ..rule(task, dating) }
}

const fn opt_in(rule: Rule) -> Rule {
    Rule { on_by_default: false, ..rule }
}

const FOR_WORKERS: &str = "Only workers read it, to catch up after losing touch with the writer.";
const HISTORY: &str = "It is the rooms' history.";
const ACCOUNT: &str = "It is the only copy of users' settings, and Synapse replaces rows in place.";
const UNDELIVERED: &str = "It holds undelivered messages and encryption keys; Synapse removes each on delivery.";
const QUEUE: &str = "It is a queue of work; Synapse removes each row once it is handled.";
const FROM_TOKEN: &str = "/sync reads it from a client's token, however old.";

pub const CACHE_TABLE: &StreamTable = &TABLES[0];

#[rustfmt::skip]
pub const TABLES: &[StreamTable] = &[
    table("cache_invalidation_stream_by_instance", CACHES,
        Prune(rule("cache_invalidation", Dating::Column("invalidation_ts"))), FOR_WORKERS),
    with_id("event_stream_ordering",
        table("ex_outlier_stream", EVENTS, Prune(rule("ex_outlier", Dating::Event)), FOR_WORKERS)),
    with_id("event_stream_ordering",
        table("ex_outlier_stream", BACKFILL, Prune(rule("ex_outlier", Dating::Event)), FOR_WORKERS)),
    table("un_partial_stated_event_stream", UN_PARTIAL_STATED_EVENTS,
        Prune(rule("un_partial_stated_events", Dating::Samples)), FOR_WORKERS),
    table("deleted_pushers", PUSHERS, Prune(rule("deleted_pushers", Dating::Samples)), FOR_WORKERS),
    table("push_rules_stream", PUSH_RULES,
        Prune(superseded("push_rules", Dating::EventAfter("event_stream_ordering"), &["user_id"])),
        "/sync asks only whether a user has a row after its token, which the user's newest row answers."),
    table("current_state_delta_stream", EVENTS,
        // Sliding sync keeps a connection for seven idle days.
        Prune(Rule { min_retention: DAY.saturating_mul(8), ..opt_in(rule("current_state_deltas", Dating::Event)) }),
        "Background jobs and /sync read it. A client whose token is older than the retention misses changes."),
    table("presence_stream", PRESENCE,
        Prune(opt_in(superseded("superseded_presence", Dating::Samples, &["user_id"]))),
        "A user's newest row is the only copy of their presence, and is never removed."),
    table("device_lists_stream", DEVICE_LISTS,
        Prune(opt_in(superseded("superseded_device_lists", Dating::Samples, &["user_id", "device_id"]))),
        "A device's newest row tells clients to fetch its keys, and is never removed."),

    with_id("stream_ordering", table("events", EVENTS, Never, HISTORY)),
    with_id("stream_ordering", table("events", BACKFILL, Never, HISTORY)),
    table("un_partial_stated_room_stream", UN_PARTIAL_STATED_ROOMS, Never, FROM_TOKEN),
    with_id("id", table("pushers", PUSHERS, Never, "It holds the pushers that are in use.")),
    table("receipts_linearized", RECEIPTS, Never, "It is the only copy of read receipts."),
    table("account_data", ACCOUNT_DATA, Never, ACCOUNT),
    table("room_account_data", ACCOUNT_DATA, Never, ACCOUNT),
    table("room_tags_revisions", ACCOUNT_DATA, Never, "It has one row per user and room, which /sync reads."),
    table("device_inbox", TO_DEVICE, Never, UNDELIVERED),
    table("device_federation_outbox", TO_DEVICE, Never, UNDELIVERED),
    table("user_signature_stream", DEVICE_LISTS, Never, FROM_TOKEN),
    table("device_lists_outbound_pokes", DEVICE_LISTS, Never, QUEUE),
    table("device_lists_remote_pending", DEVICE_LISTS, Never, QUEUE),
    table("device_lists_changes_in_room", DEVICE_LISTS, LeftToSynapse,
        "Recent releases prune it after 30 days, and keep a mark of their own that its readers check."),
    table("e2e_cross_signing_keys", SIGNING_KEYS, Never, "It holds users' cross-signing keys."),
    table("thread_subscriptions", THREADS, Never, "It is the only copy of users' subscriptions."),
    table("sticky_events", STICKY_EVENTS, LeftToSynapse, "Synapse removes each row when it expires."),
    table("profile_updates", PROFILES, Never, FROM_TOKEN),
    table("quarantined_media_changes", QUARANTINED_MEDIA, Never, "The admin API pages through all of it."),
];

/// The minimum retentions are those of Synapse's own jobs in its newest release.
pub const INBOUND_LOGS: &[InboundLog] = &[
    InboundLog {
        name: "device_federation_inbox",
        time: "received_ts",
        min_retention: DAY.saturating_mul(7),
        reason: "It only keeps a to-device message that is sent again from arriving twice. \
                 Synapse prunes it after 7 days since 1.133, and before that never.",
    },
    InboundLog {
        name: "received_transactions",
        time: "ts",
        min_retention: DAY,
        reason: "It only answers a federation transaction that is sent again. \
                 Synapse prunes it after a day since 1.132, and before that after 30.",
    },
];
