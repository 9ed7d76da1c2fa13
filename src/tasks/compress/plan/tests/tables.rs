//! A room's tables, in memory.

use std::collections::{BTreeMap, BTreeSet};

use super::super::{Candidate, Forest, Group, GroupHeader, Reader, Rewrite, SkipReason, Source, bases, plan};

pub type State = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub parent: Option<i64>,
    pub rows: Vec<(String, String)>,
    pub is_used: bool,
    pub is_marked: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables {
    pub groups: BTreeMap<i64, Stored>,
    pub heads: Vec<i64>,
    pub candidates: Vec<Candidate>,
}

impl Tables {
    pub fn chain(&self, id: i64) -> impl Iterator<Item = i64> {
        std::iter::successors(Some(id), |id| self.groups.get(id)?.parent)
    }

    pub fn depth(&self, id: i64) -> usize {
        self.chain(id).count() - 1
    }

    /// As Synapse reads it: for each key, the row with the highest group id.
    pub fn state(&self, id: i64) -> State {
        let chain: BTreeSet<_> = self.chain(id).collect();
        chain.iter().flat_map(|id| self.groups[id].rows.iter().cloned()).collect()
    }

    pub fn live(&self) -> BTreeSet<i64> {
        self.groups.iter().filter(|(_, group)| group.is_used).flat_map(|(&id, _)| self.chain(id)).collect()
    }

    pub fn row_count(&self) -> usize {
        self.groups.values().map(|group| group.rows.len()).sum()
    }

    pub fn forest(&self) -> Forest {
        let ids: Vec<_> = self.groups.keys().copied().collect();
        let mut forest = Forest::default();
        forest.groups.extend(self.headers(&ids));
        self.read_rows(&ids, &mut forest).unwrap();
        forest
    }

    /// Compresses one window. Returns whether there are more.
    pub fn step(&mut self, reader: &mut Reader, work: usize, max_hops: usize) -> Result<bool, SkipReason> {
        let window = reader.read(self, work)?;
        let plan = plan(&reader.forest, &window, &self.heads, max_hops)?;
        self.write(&reader.forest, &plan.rewrites);
        self.candidates.extend(&plan.candidates);
        reader.move_past(&window, plan);
        Ok(window.groups_ahead > 0)
    }

    /// Gives bases to the first of these. Returns how many it took.
    pub fn add_bases(&mut self, reader: &mut Reader, candidates: &[Candidate], max_hops: usize) -> usize {
        let (window, taken) = reader.read_candidates(self, candidates, 1).unwrap();
        let plan = bases::plan(&mut reader.forest, &window, &window.range, &self.heads, max_hops).unwrap();
        self.write(&reader.forest, &plan.rewrites);
        reader.forest.apply(plan.rewrites);
        taken
    }

    fn write(&mut self, forest: &Forest, rewrites: &[Rewrite]) {
        for rewrite in rewrites {
            let group = self.groups.entry(rewrite.id).or_default();
            group.parent = rewrite.parent;
            let rows = rewrite.rows.iter().map(|&entry| forest.text(entry).map(|text| str::from_utf8(text).unwrap()));
            group.rows = rows.map(|[_, key, event]| (key.to_owned(), event.to_owned())).collect();
        }
    }
}

impl Source for Tables {
    fn ids_after(&self, id: i64, limit: usize) -> Vec<i64> {
        self.groups.range(id + 1..).map(|(&id, _)| id).take(limit).collect()
    }

    fn bases(&self) -> Vec<i64> {
        self.groups.range(..0).map(|(&id, _)| id).collect()
    }

    fn in_room(&self, ids: &[i64]) -> Vec<i64> {
        ids.iter().copied().filter(|id| self.groups.contains_key(id)).collect()
    }

    fn headers(&self, ids: &[i64]) -> Vec<GroupHeader> {
        let headers =
            |&Stored { parent, is_used, is_marked, .. }| Group { parent, is_used, is_marked, ..Group::default() };
        ids.iter().map(|id| (*id, self.groups.get(id).map(headers).unwrap_or_default())).collect()
    }

    fn children(&self, parents: &[i64], above: i64, limit: usize) -> Vec<(i64, i64)> {
        let edges = self.groups.iter().filter_map(|(&id, group)| Some((id, group.parent?)));
        edges
            .filter(|&(child, parent)| child > above || child <= parent)
            .filter(|(_, parent)| parents.binary_search(parent).is_ok())
            .take(limit)
            .collect()
    }

    fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        let mut found: BTreeSet<_> = ids.iter().copied().collect();
        for (&id, group) in &self.groups {
            if group.parent.is_some_and(|parent| found.contains(&parent)) {
                found.insert(id);
            }
        }
        found.into_iter().take(limit).collect()
    }

    fn ancestors(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        ids.iter().flat_map(|&id| self.chain(id)).collect::<BTreeSet<_>>().into_iter().take(limit).collect()
    }

    fn read_rows(&self, ids: &[i64], forest: &mut Forest) -> Result<(), SkipReason> {
        for id in ids {
            let rows = self.groups.get(id).into_iter().flat_map(|group| &group.rows);
            let rows = rows.map(|(key, event)| forest.entry(["type", key, event].map(str::as_bytes)));
            let rows = rows.collect::<Result<_, _>>()?;
            forest.groups.get_mut(id).unwrap().rows = rows;
        }
        Ok(())
    }
}
