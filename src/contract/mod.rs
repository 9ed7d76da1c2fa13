//! The contract between a task and everything else. The engine, the reports, the doctor and the other tasks know of a
//! task only what its [`Task`] declares.

mod batch;
mod estimate;
mod list;
mod task;

pub use batch::*;
pub use estimate::*;
pub use list::*;
pub use task::*;
