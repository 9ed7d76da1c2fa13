//! Questions that need both stores: which groups are in use, and whether a room's latest state is complete.

use rustc_hash::FxHashSet;

use super::Synapse;
use super::groups::{DOWNWARDS, EDGES, REFERENCES};
use super::lookup::Lookup;
use super::state_store::StateView;
use crate::pg::{hooks, server};

impl Synapse {
    /// Those of `ids`, which ascend, that an event uses or is being stored on.
    ///
    /// The references are read after `view` was taken. Synapse commits a reference before it deletes its row in
    /// `state_groups_persisting`, so in this order one of the two is always seen.
    pub fn roots(&self, view: &StateView, ids: &[i64]) -> FxHashSet<i64> {
        let mut roots = FxHashSet::default();
        if hooks::guard("persisting_is_root") {
            roots.extend(view.persisting(ids));
        }
        roots.extend(self.main().referenced(ids));
        roots
    }

    /// The highest existing group that an event uses. Groups above it look just like live groups whose events are
    /// kept in another database.
    pub fn newest_used_group(&self) -> i64 {
        if self.is_split() {
            return self.newest_confirmed_group().unwrap_or(i64::MIN);
        }
        let exists = |id: &i64| !self.state().view().existing(&[*id]).is_empty();
        self.used_groups_downwards().find(exists).unwrap_or(i64::MIN)
    }

    /// Synapse's current position, including uncommitted work. Once [`Self::newest_stored_position`] is past that, the
    /// references that we read are those that Synapse has written since.
    ///
    /// It is a position in the stream of events. A copy of another database could have later events of its own, so there
    /// it is the id of a state group.
    pub fn position_now(&self) -> Option<i64> {
        if self.is_split() { self.state().last_id_drawn() } else { self.main().last_event_position() }
    }

    pub fn newest_stored_position(&self) -> i64 {
        if self.is_split() { self.newest_used_group() } else { self.main().newest_event_with_state() }
    }

    /// Those of `ids`, which ascend, that an event or an edge refers to, by any index.
    pub fn referred_to(&self, ids: &[i64]) -> Vec<i64> {
        let parents = Lookup::new(self, &[EDGES]).present_in_any_index(EDGES, DOWNWARDS[0], ids);
        [self.main().referenced_by_any_index(ids), parents].concat()
    }

    /// A count that changes when references or edges are written, once the statistics report them. With `track_counts`
    /// off, it always changes.
    pub fn references_written(&self) -> i64 {
        self.main().synapse.rows_written(REFERENCES) + self.rows_written(EDGES)
    }

    fn rows_written(&self, table: &str) -> i64 {
        self.catalogue.one(
            "SELECT CASE WHEN current_setting('track_counts')::bool
                         THEN coalesce(pg_stat_get_tuples_inserted($1) + pg_stat_get_tuples_updated($1), 0)
                         ELSE extract(epoch FROM clock_timestamp()) END::bigint",
            &[&self.table_id(table)],
        )
    }

    fn used_groups_downwards(&self) -> impl Iterator<Item = i64> {
        let main = self.main();
        std::iter::successors(main.referenced_below(i64::MAX), move |id| main.referenced_below(*id))
    }

    /// Whether a forward extremity has no state group, a missing group in its chain of deltas, or no `m.room.create`.
    pub fn is_damaged(&self, room: &str) -> bool {
        let is_complete = |head: Option<i64>| {
            server::check_for_interrupts();
            let Some(head) = head else { return false };
            let view = self.state().view();
            let chain = view.ancestors(&[head], usize::MAX, |_, _| {});
            view.existing(&chain) == chain && self.state().has_create_event(&chain)
        };
        !self.main().heads(room).into_iter().all(is_complete)
    }
}
