use super::{Finding, Spec};

pub const TASKS: &[Spec] = &[];

/// This module's rows of `prune_check()`.
pub fn findings() -> Vec<Finding> {
    Vec::new()
}

/// State rows that compressing this room would save; `None` if that is not known by the deadline.
pub fn saving(_synapse: &crate::synapse::Synapse, _room: &str, _deadline: std::time::Instant) -> Option<i64> {
    None
}
