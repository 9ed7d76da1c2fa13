//! What is removed, and why that is safe. No task imports another: see [`crate::contract`].

pub mod abandoned_rooms;
pub mod common;
pub mod compress;
pub mod leftovers;
pub mod old_extremities;
pub mod publications;
pub mod reclaim;
pub mod remote_history;
pub mod state_groups;
pub mod streams;
