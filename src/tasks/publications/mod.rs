use super::{Finding, Spec};

pub const TASKS: &[Spec] = &[];

/// This module's rows of `prune_check()`.
pub fn findings() -> Vec<Finding> {
    Vec::new()
}
