//! What an administrator can do about a room, user, device or server that has a large share of the database.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::pg::quote_literal;
use crate::synapse::Synapse;
use crate::synapse::contents::{Cause, Device};
use crate::words;

/// Synapse keeps a room below ten by itself.
pub const MANY_EXTREMITIES: i64 = 100;
/// Strangers choose these ids, so whatever a shell or a URL would interpret is encoded.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'@').remove(b':').remove(b'.').remove(b'-').remove(b'_');

/// A command for Synapse's admin API. It ends the advice, so that no full stop follows it.
fn curl(method: &str, path: &[&str], body: Option<&str>) -> String {
    let path: Vec<_> = path.iter().map(|part| utf8_percent_encode(part, ENCODED).to_string()).collect();
    let body = body.map(|json| format!(" -d '{json}'")).unwrap_or_default();
    format!(
        "curl -X {method} -H \"Authorization: Bearer $TOKEN\" localhost:8008/_synapse/admin/{}{body}",
        path.join("/")
    )
}

fn delete_room(room: &str) -> String {
    curl("DELETE", &["v2", "rooms", room], Some("{}"))
}

/// `key` identifies the owner. `extremities` is a room's number of them, if that is large.
pub fn for_owner(synapse: &Synapse, table: &str, cause: Cause, key: &[String], extremities: Option<i64>) -> String {
    let id = key[0].as_str();
    match cause {
        Cause::DeviceNeverSyncs => {
            let seen = match synapse.device(id, &key[1]) {
                Some(Device::Deleted) => {
                    return "The device has been deleted, so the task leftovers removes them.".into();
                }
                Some(Device::LastSeen(time)) => format!("The device was last seen on {}.", time.date()),
                Some(Device::NeverSeen) => "The device has never been seen.".into(),
                None => String::new(),
            };
            let sign_out = curl("DELETE", &["v2", "users", id, "devices", &key[1]], None);
            words::sentences([seen, format!("If nobody needs them, sign it out: {sign_out}")])
        }
        Cause::ServerUnreachable => {
            let Some(since) = synapse.unreachable_since(id) else {
                return "Synapse has noted no failure to reach it, and removes them as it sends them.".into();
            };
            let (table, server, since) = (synapse.qualified(table), quote_literal(id), since.date());
            let if_gone = format!("If it is gone for good, run DELETE FROM {table} WHERE destination = {server};");
            let retry = curl("POST", &["v1", "federation", "destinations", id, "reset_connection"], None);
            format!("It has been unreachable since {since}. {if_gone} If it is back, have Synapse send them: {retry}")
        }
        Cause::DevicesChange if !synapse.is_local_user(id) => "Only this user's own server can stop that.".into(),
        Cause::DevicesChange => format!(
            "A bot that logs in again and again does that: have it keep its token. Until then, lock it out: {}",
            curl("PUT", &["v2", "users", id], Some(r#"{"locked": true}"#))
        ),
        Cause::ManyExtremities => extremities.map(|count| for_extremities(id, count)).unwrap_or_default(),
        Cause::LargePrivateRoom => format!(
            "They go if the room is made public, or if all local users leave. To delete the room for them, with no undo: {}",
            delete_room(id)
        ),
        Cause::Other(_, sentence) => sentence.into(),
    }
}

pub fn for_extremities(room: &str, count: i64) -> String {
    format!(
        "It has {} forward extremities, which make it slow and large. To keep only the newest: {}",
        words::number(count),
        curl("DELETE", &["v1", "rooms", room, "forward_extremities"], None)
    )
}

pub fn for_history(synapse: &Synapse, room: &str) -> String {
    match synapse.has_joined_local_user(room) {
        Some(true) => {
            "It is in use. prune_rooms() says what purging its old messages from other servers would free.".into()
        }
        Some(false) => format!("No local user is joined. To purge it, with no undo: {}", delete_room(room)),
        None => String::new(),
    }
}
