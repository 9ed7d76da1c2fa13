//! Which rooms have a history that can be fetched again.

use std::collections::HashSet;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use wildmatch::WildMatch;

use crate::pg::hooks;
use crate::synapse::history::{History, VISIBILITY};
use crate::tasks::common::purging::Criteria;

/// So that the loss of one does not matter.
const LEAST_SERVERS: usize = 2;
pub const HIDDEN: &str = "its history is or was visible only to members, so other servers may not show it again";

/// A room that qualifies.
pub struct Shared {
    /// The end of each local user's id.
    pub local_suffix: String,
    other_servers: HashSet<String>,
}

impl Shared {
    pub fn has_server_of(&self, user: &str) -> bool {
        user.split_once(':').is_some_and(|(_, server)| self.other_servers.contains(server))
    }
}

/// The error is the end of a sentence on why not.
pub fn check(history: &History, criteria: &Criteria, room: &str) -> Result<Shared, &'static str> {
    if criteria.is_exempt(room) {
        return Err("it is in synapse_prune.exempt_rooms");
    }
    let local_suffix =
        history.local_suffix(room).ok_or("no local user is joined, so nothing could be fetched again")?;
    let other_servers = HashSet::from_iter(history.reachable_servers(room, &local_suffix));
    let is_denied = |acl: String| !content::<ServerAcl>(&acl).is_some_and(|acl| acl.allows(&local_suffix[1..]));
    if other_servers.len() < LEAST_SERVERS && hooks::guard("other_servers") {
        Err("it has fewer than two other servers that Synapse can reach")
    } else if history.current_state(room, VISIBILITY).is_some_and(|json| hides_history(&json)) {
        Err(HIDDEN)
    } else if history.current_state(room, "m.room.server_acl").is_some_and(is_denied) && hooks::guard("server_acl") {
        Err("its server ACL shuts this server out")
    } else if history.is_joining(room) {
        Err("Synapse is still joining it")
    } else {
        Ok(Shared { local_suffix, other_servers })
    }
}

/// Of an event that sets the history's visibility. In doubt, it does.
pub fn hides_history(json: &str) -> bool {
    #[derive(Deserialize)]
    struct Visibility {
        history_visibility: String,
    }
    let is_open = |content: Visibility| matches!(content.history_visibility.as_str(), "shared" | "world_readable");
    !content(json).is_some_and(is_open) && hooks::guard("history_visibility")
}

fn content<T: DeserializeOwned>(json: &str) -> Option<T> {
    #[derive(Deserialize)]
    struct Event<T> {
        content: T,
    }
    serde_json::from_str::<Event<T>>(json).ok().map(|event| event.content)
}

#[derive(Deserialize)]
struct ServerAcl {
    #[serde(default)]
    allow: Vec<String>,
    #[serde(default)]
    deny: Vec<String>,
    allow_ip_literals: Option<bool>,
}

impl ServerAcl {
    fn allows(&self, server: &str) -> bool {
        let host =
            server.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(server, |(host, _)| host);
        let is_ip_literal = host.starts_with('[') || host.parse::<std::net::Ipv4Addr>().is_ok();
        let matches =
            |patterns: &[String]| patterns.iter().any(|glob| WildMatch::new_case_insensitive(glob).matches(host));
        matches(&self.allow) && !matches(&self.deny) && !(is_ip_literal && self.allow_ip_literals == Some(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_acl_that_cannot_be_read_shuts_everybody_out() {
        let allows = |acl: &str, server| {
            content::<ServerAcl>(&format!(r#"{{"content": {acl}}}"#)).is_some_and(|acl| acl.allows(server))
        };
        assert!(allows(r#"{"allow": ["*"], "deny": ["evil.*"]}"#, "example.org:8448"));
        assert!(!allows(r#"{"allow": ["*"], "deny": ["EXAMPLE.or?"]}"#, "example.org:8448"));
        assert!(!allows(r#"{"allow": ["*"], "allow_ip_literals": false}"#, "10.0.0.1:8448"));
        assert!(!allows("{}", "example.org") && !allows(r#"{"allow": "*"}"#, "example.org"));
    }
}
