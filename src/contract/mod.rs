//! The contract between a task and everything else.

mod batch;
mod list;

pub use batch::*;
pub use list::*;
