//! The decisions of marking and sweeping, over plain data.

use roaring::RoaringTreemap;
use rustc_hash::FxHashMap;

/// A compact set of group ids.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupSet(RoaringTreemap);

impl GroupSet {
    pub fn contains(&self, id: i64) -> bool {
        self.0.contains(id.cast_unsigned())
    }

    pub fn insert(&mut self, id: i64) {
        self.0.insert(id.cast_unsigned());
    }

    pub fn remove_all(&mut self, other: &Self) {
        self.0 -= &other.0;
    }

    pub fn add_all(&mut self, other: &Self) {
        self.0 |= &other.0;
    }

    pub fn intersects(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }

    pub fn len(&self) -> i64 {
        self.0.len().cast_signed()
    }

    /// Highest first, which puts children before their parents.
    pub fn descending(&self) -> Vec<i64> {
        let mut ids: Vec<_> = self.0.iter().map(u64::cast_signed).collect();
        ids.sort_unstable_by(|a, b| b.cmp(a));
        ids
    }

    /// Roaring's portable format.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.serialized_size());
        self.0.serialize_into(&mut bytes).expect("writing to memory cannot fail");
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::try_from_bytes(bytes).expect("a stored set of state groups is damaged")
    }

    pub fn try_from_bytes(bytes: &[u8]) -> Option<Self> {
        RoaringTreemap::deserialize_from(bytes).ok().map(Self)
    }
}

impl FromIterator<i64> for GroupSet {
    fn from_iter<I: IntoIterator<Item = i64>>(ids: I) -> Self {
        let mut ids: Vec<_> = ids.into_iter().map(i64::cast_unsigned).collect();
        ids.sort_unstable();
        Self(ids.into_iter().collect())
    }
}

/// Those of `unreferenced` whose children are all dead. It gives each group with its children, highest id first.
/// `known` holds the groups found dead before. A cycle of edges is never dead.
pub fn dead<'a>(unreferenced: impl Iterator<Item = (i64, &'a [i64])>, known: &GroupSet) -> Vec<i64> {
    let mut found: Vec<i64> = Vec::new();
    for (id, children) in unreferenced {
        if children.iter().all(|child| found.binary_search_by(|dead| child.cmp(dead)).is_ok() || known.contains(*child))
        {
            found.push(id);
        }
    }
    found
}

/// What the sweep does with a group. If a descendant is kept, the group is kept too: the greatest verdict wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Remove,
    /// It stays in the ledger for a later sweep.
    Defer(Obstacle),
    /// It leaves the ledger. It may still be garbage, and is then marked afresh.
    Restart,
    /// It leaves the ledger, because it is in use.
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// A descendant has been deferred.
    Child,
    OtherRoom,
    SetAside,
    NewerThanUsed,
    Purge,
    Lock,
}

/// What the check under locks has seen of one group in the ledger.
#[derive(Clone, Debug)]
pub struct CheckedGroup {
    pub id: i64,
    /// False if only its rows, edges or mark are left.
    pub exists: bool,
    pub is_root: bool,
    /// It needs no mark, or its mark is as we recorded it.
    pub mark_is_valid: bool,
    /// We hold the locks on it, its mark and its parents, as far as they exist.
    pub locked: bool,
    pub obstacle: Option<Obstacle>,
    pub children: Vec<i64>,
}

impl CheckedGroup {
    fn own_verdict(&self) -> Verdict {
        match self.obstacle {
            _ if self.is_root => Verdict::Live,
            _ if self.exists && !self.mark_is_valid => Verdict::Restart,
            Some(obstacle) => Verdict::Defer(obstacle),
            None if self.locked => Verdict::Remove,
            None => Verdict::Defer(Obstacle::Lock),
        }
    }
}

/// A verdict for each group. A group is removed only if each of its children is removed with it.
pub fn judge(checked: &[CheckedGroup], ledger: &GroupSet) -> Vec<Verdict> {
    let position: FxHashMap<_, _> = checked.iter().enumerate().map(|(at, group)| (group.id, at)).collect();
    let mut verdicts: Vec<_> = checked.iter().map(CheckedGroup::own_verdict).collect();
    let mut parents = vec![Vec::new(); checked.len()];
    for (at, group) in checked.iter().enumerate() {
        for &child in &group.children {
            match position.get(&child) {
                Some(&child_at) => parents[child_at].push(at),
                None if ledger.contains(child) => verdicts[at] = verdicts[at].max(Verdict::Defer(Obstacle::Child)),
                None => verdicts[at] = verdicts[at].max(Verdict::Restart),
            }
        }
    }
    let mut kept: Vec<_> = (0..checked.len()).filter(|&at| verdicts[at] != Verdict::Remove).collect();
    while let Some(at) = kept.pop() {
        let inherited = match verdicts[at] {
            Verdict::Defer(_) => Verdict::Defer(Obstacle::Child),
            verdict => verdict,
        };
        for &parent in &parents[at] {
            if verdicts[parent] < inherited {
                verdicts[parent] = inherited;
                kept.push(parent);
            }
        }
    }
    verdicts
}
