//! How much of a table is wanted or published, as plain data.

use std::collections::BTreeSet;

/// `None` is everything.
pub type Selection = Option<BTreeSet<String>>;

/// The default is the whole table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subset {
    pub columns: Selection,
    /// A row is included if any of these holds. They are compared as text, which errs towards publishing more.
    pub terms: Selection,
}

impl Subset {
    pub fn nothing() -> Self {
        Self { columns: Some(BTreeSet::new()), terms: Some(BTreeSet::new()) }
    }

    pub fn includes(&self, other: &Self) -> bool {
        let includes = |ours: &Selection, theirs: &Selection| {
            ours.as_ref().is_none_or(|ours| theirs.as_ref().is_some_and(|theirs| ours.is_superset(theirs)))
        };
        includes(&self.columns, &other.columns) && includes(&self.terms, &other.terms)
    }

    pub fn extend(&mut self, other: &Self) {
        for (ours, theirs) in [(&mut self.columns, &other.columns), (&mut self.terms, &other.terms)] {
            match (ours.as_mut(), theirs) {
                (Some(ours), Some(theirs)) => ours.extend(theirs.iter().cloned()),
                _ => *ours = None,
            }
        }
    }

    /// The terms as one condition.
    pub fn filter(&self) -> Option<String> {
        let terms: Vec<_> = self.terms.as_ref()?.iter().map(String::as_str).collect();
        Some(if terms.is_empty() { "false".into() } else { terms.join(" OR ") })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn subsets() -> impl Strategy<Value = Subset> {
        let selection = || {
            let name = (0..4u8).prop_map(|number| number.to_string());
            proptest::option::of(proptest::collection::btree_set(name, 0..4))
        };
        (selection(), selection()).prop_map(|(columns, terms)| Subset { columns, terms })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_union_is_the_least_that_includes_both(first in subsets(), second in subsets(), other in subsets()) {
            let mut union = first.clone();
            union.extend(&second);
            prop_assert!(union.includes(&first) && union.includes(&second));
            prop_assert_eq!(other.includes(&union), other.includes(&first) && other.includes(&second));
            prop_assert_eq!(union == first, first.includes(&second));
        }
    }
}
