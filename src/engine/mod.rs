//! Runs a task batch by batch: sizes batches by time, keeps one task's failure from the others, lets only one runner
//! work on a task, and records what came of it.

mod closing_line;
pub mod drivers;
mod gates;
pub mod pace;
mod progress;
pub mod record;
mod report;
mod runner;
pub mod trouble;

pub use gates::{
    Install, check_install, check_may_write, check_settings, installed, name_lock_holder, wait_for_runner,
};
pub use report::Report;
pub use runner::Runner;
