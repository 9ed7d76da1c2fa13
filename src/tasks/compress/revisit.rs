//! Groups that affected a room's plan and may still change. When one does, the room is compressed again from the start.

use super::queue;
use crate::pg::Sql;
use crate::synapse::Synapse;

const CHECKED_AT_ONCE: i64 = 50_000;

#[derive(Clone, Copy)]
pub enum Until {
    /// A live group that was skipped for its mark. Either it loses the mark, or its children become snapshots.
    Unmarked,
    /// A snapshot that looked like garbage, or a child of one.
    Used,
    /// A base. When Synapse's deleter removes it, its children become snapshots again.
    Gone,
}

impl Until {
    fn name(self) -> &'static str {
        match self {
            Self::Unmarked => "unmarked",
            Self::Used => "used",
            Self::Gone => "gone",
        }
    }
}

pub fn watch(room: &str, ids: Vec<i64>, until: Until) {
    if !ids.is_empty() {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.compress_watched SELECT $1, unnest($2), $3 ON CONFLICT DO NOTHING",
            &[&until.name(), &ids, &room],
        );
    }
}

pub fn queue_changed_rooms(synapse: &Synapse) {
    for until in [Until::Unmarked, Until::Used, Until::Gone] {
        let mut after = i64::MIN;
        loop {
            let ids: Vec<i64> = Sql::as_extension_owner().rows(
                "SELECT state_group FROM synapse_prune.compress_watched
                 WHERE until = $1 AND state_group > $2 ORDER BY state_group LIMIT $3",
                &[&until.name(), &after, &CHECKED_AT_ONCE],
            );
            let Some(&last) = ids.last() else { break };
            check(synapse, &ids, until);
            after = last;
        }
    }
}

fn check(synapse: &Synapse, ids: &[i64], until: Until) {
    let view = synapse.state().view();
    let all_but = |some: Vec<i64>| ids.iter().copied().filter(|id| some.binary_search(id).is_err()).collect();
    let changed: Vec<i64> = match until {
        Until::Unmarked => all_but(view.marked(ids)),
        Until::Gone => all_but(view.existing(ids)),
        Until::Used => {
            unwatch(all_but(view.existing(ids)), until);
            synapse.main().referenced(ids)
        }
    };
    let mut rooms = unwatch(changed, until);
    rooms.sort_unstable();
    rooms.dedup();
    if !rooms.is_empty() {
        queue::start_rooms_again(rooms);
    }
}

/// Stops watching these groups, and returns their rooms.
fn unwatch(ids: Vec<i64>, until: Until) -> Vec<String> {
    if ids.is_empty() {
        return Vec::new();
    }
    Sql::as_extension_owner().rows(
        "DELETE FROM synapse_prune.compress_watched WHERE until = $1 AND state_group = ANY ($2) RETURNING room_id",
        &[&until.name(), &ids],
    )
}
