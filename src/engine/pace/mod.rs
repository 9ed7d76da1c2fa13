//! How large a batch is, and how long the worker rests after it.

mod rest;
mod size;

pub use rest::{Rest, Start};
pub use size::Pace;
