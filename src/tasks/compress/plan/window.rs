//! Reads a room a window at a time, and keeps what the next window may build on.

use std::collections::{BTreeSet, VecDeque};

use super::{Candidate, Forest, Group, Plan, SkipReason, base_ids};

/// Reading a group costs about as much as this many rows.
const GROUP_COST: usize = 8;
const MAX_GROUPS: usize = 8192;
/// Descendants beyond a window that are planned with it.
const MAX_DESCENDANTS: usize = 2048;
const MAX_ANCESTORS: usize = 50_000;
/// The groups before a window that are considered as parents, besides their ancestors.
const RECENT_GROUPS: usize = 512;
/// The limit on the rows in their chains, beyond twice the rows of the newest chain.
const RECENT_ROWS: usize = 20_000;
const BACKLOG_GROUPS: usize = 64;
/// The first base saves nothing by itself.
const MIN_CANDIDATES: usize = 4;
const IDS_AT_ONCE: usize = 32_768;
const HEADERS_AT_ONCE: usize = 256;

/// A group without its rows.
pub type GroupHeader = (i64, Group);

/// One room's tables.
pub trait Source {
    /// The lowest ids above `id`, in order.
    fn ids_after(&self, id: i64, limit: usize) -> Vec<i64>;
    /// Our bases, in order.
    fn bases(&self) -> Vec<i64>;
    /// Those of `ids` that are groups of this room, in order.
    fn in_room(&self, ids: &[i64]) -> Vec<i64>;
    /// For each of `ids`, which ascend. A deleted group looks like an empty one that nothing uses.
    fn headers(&self, ids: &[i64]) -> Vec<GroupHeader>;
    /// Each (child, parent) edge to `parents`, which ascend, whose child is above `above` or not above its parent.
    fn children(&self, parents: &[i64], above: i64, limit: usize) -> Vec<(i64, i64)>;
    /// These groups and their descendants.
    fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64>;
    /// These groups and their ancestors.
    fn ancestors(&self, ids: &[i64], limit: usize) -> Vec<i64>;
    /// Adds the rows of these groups, which ascend and are in `forest`.
    fn read_rows(&self, ids: &[i64], forest: &mut Forest) -> Result<(), SkipReason>;
}

#[derive(Default)]
pub struct Window {
    /// A range of ids, and the descendants of those groups if they are few.
    pub groups: BTreeSet<i64>,
    /// Groups with descendants that we have not seen, and that therefore must not get deeper.
    pub with_unread_descendants: BTreeSet<i64>,
    /// A child of one of `groups` whose id is not higher. We read by rising ids, and so have not seen it.
    pub child_with_lower_id: Option<i64>,
    /// The groups of the range, in order.
    pub range: Vec<i64>,
    /// At least this many follow the range; zero at the room's end.
    pub groups_ahead: usize,
    /// Rows that may be added to make a head shallow. On a first visit the room may be dormant, so it must not grow.
    pub extra_rows: i64,
    pub removes_bases: bool,
    pub is_bases_only: bool,
    /// This visit to the room began with many groups to do.
    pub is_backlog: bool,
    /// The cost of reading the window, in rows.
    pub work: usize,
    pub snapshot_rows: usize,
}

pub struct Reader {
    pub forest: Forest,
    /// Groups up to here are done.
    pub done_through: i64,
    /// The last done groups that events use, oldest first. With `done_through`, all that a new reader needs.
    pub recent: Vec<i64>,
    removes_bases: bool,
    extra_rows: i64,
    next_headers: VecDeque<GroupHeader>,
    next_ids: VecDeque<i64>,
    listed_through: Option<i64>,
    listed: usize,
}

impl Reader {
    pub fn new(done_through: i64, recent: Vec<i64>, removes_bases: bool) -> Self {
        let extra_rows = if recent.is_empty() { 0 } else { i64::MAX };
        let (forest, next_headers, next_ids, listed) = Default::default();
        let listed_through = Some(done_through);
        Self { forest, done_through, recent, removes_bases, extra_rows, next_headers, next_ids, listed_through, listed }
    }

    /// A reader that treats these groups, which ascend, as the whole room.
    pub fn for_ids(ids: Vec<i64>) -> Self {
        Self { next_ids: ids.into(), listed_through: None, ..Self::new(i64::MIN, Vec::new(), false) }
    }

    /// Whether there are `enough` new groups, or a snapshot among them.
    pub fn is_due(&mut self, source: &impl Source, enough: usize) -> bool {
        self.look_ahead(source);
        self.next_headers.len() >= enough || self.next_headers.iter().any(|(_, group)| group.parent.is_none())
    }

    /// Reads about `work` rows of new groups, and all else that planning them takes.
    pub fn read(&mut self, source: &impl Source, work: usize) -> Result<Window, SkipReason> {
        if self.forest.groups.is_empty() {
            self.read_recent(source)?;
        }
        // Each window goes over a whole state, so a larger state takes a larger window.
        let work = work.max(self.forest.row_count() / 4);
        let mut window =
            Window { extra_rows: self.extra_rows.max(0), removes_bases: self.removes_bases, ..Window::default() };
        while (window.work < work && window.range.len() < MAX_GROUPS) || self.is_near_end(source) {
            let headers = self.take_until_snapshot(source);
            let ids: Vec<_> = headers.iter().map(|(id, _)| *id).collect();
            if ids.is_empty() {
                break;
            }
            self.load(source, headers)?;
            for group in ids.iter().map(|id| &self.forest.groups[id]) {
                window.work += GROUP_COST + group.rows.len() + self.base_to_leave(group).map_or(0, base_ids::size);
                window.snapshot_rows += if group.parent.is_none() { group.rows.len() } else { 0 };
            }
            window.range.extend(ids);
        }
        window.is_backlog = self.listed > BACKLOG_GROUPS;
        window.groups_ahead = self.next_headers.len() + self.next_ids.len();
        window.groups.extend(&window.range);
        self.read_descendants(source, &mut window)?;
        let used: Vec<_> = window.groups.iter().copied().filter(|id| self.forest.groups[id].is_used).collect();
        self.read_ancestors(source, &used)?;
        Ok(window)
    }

    /// Reads the room's bases, and the first few `candidates` with their descendants and ancestors. Also returns how
    /// many it has taken. One with too many descendants to move counts as taken, but is left out of the window.
    pub fn read_candidates(
        &mut self,
        source: &impl Source,
        candidates: &[Candidate],
        work: usize,
    ) -> Result<(Window, usize), SkipReason> {
        self.forest.keep(&self.forest.groups.keys().copied().filter(|id| base_ids::is_base(*id)).collect());
        if self.forest.groups.is_empty() {
            self.load(source, source.headers(&source.bases()))?;
        }
        // One new base can move all the others.
        let work = work.max(2 * self.forest.row_count());
        let (mut window, mut taken) = (Window::default(), 0);
        for &Candidate { id, size } in candidates {
            if (window.work >= work && taken >= MIN_CANDIDATES) || window.groups.len() >= MAX_GROUPS {
                break;
            }
            taken += 1;
            let subtree = if base_ids::is_base(id) { Vec::new() } else { source.descendants(&[id], MAX_DESCENDANTS) };
            window.work += GROUP_COST * subtree.len();
            if subtree.len() < MAX_DESCENDANTS && source.in_room(&subtree) == subtree && subtree.first() == Some(&id) {
                self.load(source, source.headers(&subtree))?;
                window.work += size;
                window.range.push(id);
                window.groups.extend(subtree);
            }
        }
        window.range.sort_unstable();
        window.range.dedup();
        window.groups_ahead = candidates.len() - taken;
        let groups = Vec::from_iter(window.groups.iter().copied());
        window.child_with_lower_id = source.children(&groups, i64::MAX, 1).first().map(|(child, _)| *child);
        let used: Vec<_> = groups.into_iter().filter(|id| self.forest.groups[id].is_used).collect();
        self.read_ancestors(source, &used)?;
        Ok((window, taken))
    }

    /// Moves past a window, whose plan has been executed.
    pub fn move_past(&mut self, window: &Window, plan: Plan) {
        self.extra_rows = self.extra_rows.saturating_add(plan.saving);
        self.forest.apply(plan.rewrites);
        let used = window.range.iter().filter(|id| self.forest.groups[id].is_used);
        // The room's last groups may not have their events stored yet.
        let last = if window.groups_ahead == 0 { used.clone().next_back() } else { window.range.last() };
        self.done_through = last.copied().unwrap_or(self.done_through);
        self.recent.extend(used);

        let mut chains = BTreeSet::new();
        let (mut rows, mut first, mut kept) = (0, None, 0);
        for &id in self.recent.iter().rev().take(RECENT_GROUPS) {
            if rows > RECENT_ROWS + 2 * first.unwrap_or(0) {
                break;
            }
            rows += self.forest.add_chain(id, &mut chains);
            first.get_or_insert(rows);
            kept += 1;
        }
        self.recent.drain(..self.recent.len() - kept);
        for &id in window.groups.iter().filter(|&&id| id > self.done_through) {
            self.forest.add_chain(id, &mut chains);
        }
        self.forest.keep(&chains);
    }

    fn look_ahead(&mut self, source: &impl Source) {
        while self.next_headers.len() < HEADERS_AT_ONCE {
            if let Some(after) = self.listed_through.filter(|_| self.next_ids.len() < IDS_AT_ONCE / 2) {
                let ids = source.ids_after(after, IDS_AT_ONCE);
                self.listed_through = ids.get(IDS_AT_ONCE - 1).copied();
                self.listed += ids.len();
                self.next_ids.extend(ids);
            }
            let ids: Vec<_> = self.next_ids.drain(..self.next_ids.len().min(HEADERS_AT_ONCE)).collect();
            if ids.is_empty() {
                return;
            }
            self.next_headers.extend(source.headers(&ids));
        }
    }

    /// The last merged delta is placed best if the head is in its window, so a short last window joins the one before.
    fn is_near_end(&mut self, source: &impl Source) -> bool {
        self.look_ahead(source);
        self.next_headers.len() < BACKLOG_GROUPS
            && self.next_headers.iter().skip(1).all(|(_, group)| self.is_delta(group))
    }

    /// A group that leaves its base is planned as a snapshot.
    fn is_delta(&self, group: &Group) -> bool {
        group.parent.is_some() && self.base_to_leave(group).is_none()
    }

    fn base_to_leave(&self, group: &Group) -> Option<i64> {
        group.parent.filter(|&parent| self.removes_bases && base_ids::is_base(parent))
    }

    /// The groups up to the next snapshot. Few edges cross that point, so it is a good place to end a window.
    fn take_until_snapshot(&mut self, source: &impl Source) -> Vec<GroupHeader> {
        self.look_ahead(source);
        let deltas = self.next_headers.iter().skip(1).take_while(|(_, group)| self.is_delta(group)).count();
        self.next_headers.drain(..self.next_headers.len().min(1 + deltas)).collect()
    }

    fn read_recent(&mut self, source: &impl Source) -> Result<(), SkipReason> {
        let mut recent = source.headers(&source.in_room(&self.recent));
        recent.retain(|(_, group)| group.is_used);
        self.recent = recent.iter().map(|(id, _)| *id).collect();
        self.load(source, recent)?;
        self.read_ancestors(source, &self.recent.clone())
    }

    fn read_descendants(&mut self, source: &impl Source, window: &mut Window) -> Result<(), SkipReason> {
        let Some(&last) = window.range.last() else { return Ok(()) };
        let edges = source.children(&window.range, last, MAX_DESCENDANTS);
        let child_with_lower_id =
            |edges: &[(i64, i64)]| edges.iter().find(|(child, parent)| child <= parent).map(|edge| edge.0);
        window.child_with_lower_id = child_with_lower_id(&edges);
        let (children, parents): (Vec<_>, Vec<_>) = edges.into_iter().unzip();
        if children.is_empty() || window.child_with_lower_id.is_some() {
            return Ok(());
        }
        let descendants = source.descendants(&children, MAX_DESCENDANTS);
        let has_all_children = children.len() < MAX_DESCENDANTS;
        if descendants.len() < MAX_DESCENDANTS && has_all_children {
            window.child_with_lower_id = child_with_lower_id(&source.children(&descendants, i64::MAX, 1));
            let headers = source.headers(&source.in_room(&descendants));
            window.groups.extend(headers.iter().map(|(id, _)| id));
            return self.load(source, headers);
        }
        if has_all_children {
            window.with_unread_descendants.extend(parents);
        } else {
            window.child_with_lower_id = child_with_lower_id(&source.children(&window.range, i64::MAX, 1));
            window.with_unread_descendants.extend(&window.range);
        }
        Ok(())
    }

    fn read_ancestors(&mut self, source: &impl Source, ids: &[i64]) -> Result<(), SkipReason> {
        let mut chains = BTreeSet::new();
        for &id in ids {
            self.forest.add_chain(id, &mut chains);
        }
        let is_new = |id: &i64| !self.forest.groups.contains_key(id);
        let missing: Vec<_> = chains.iter().filter_map(|id| self.forest.groups[id].parent).filter(is_new).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let mut ancestors = source.ancestors(&missing, MAX_ANCESTORS);
        if ancestors.len() >= MAX_ANCESTORS {
            return Err(SkipReason::TooLarge);
        }
        ancestors.retain(is_new);
        self.load(source, source.headers(&source.in_room(&ancestors)))
    }

    /// A group already in the forest keeps its parent and rows: in a dry run, the tables lack our rewrites.
    fn load(&mut self, source: &impl Source, headers: Vec<GroupHeader>) -> Result<(), SkipReason> {
        let mut new = Vec::new();
        for (id, group) in headers {
            if let Some(known) = self.forest.groups.get_mut(&id) {
                (known.is_used, known.is_marked) = (group.is_used, group.is_marked);
            } else {
                self.forest.groups.insert(id, group);
                new.push(id);
            }
        }
        if new.is_empty() { Ok(()) } else { source.read_rows(&new, &mut self.forest) }
    }
}
