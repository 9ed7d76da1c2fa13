//! Runs a task batch by batch: sizes batches by time, keeps one task's failure from the others, lets only one runner
//! work on a task, and records what came of it.

pub mod drivers;
mod gates;
mod outcome;
mod pace;
pub mod record;
mod run;

pub use gates::{Install, check_may_write, installed};
pub use outcome::{Outcome, Status};
pub use run::{Run, Step};
