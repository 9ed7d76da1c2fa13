//! How large a batch is, and how long the worker rests after it. A task only says how much it did.
//!
//! A batch aims for `batch_time`, or for twice its fixed cost if that is more. In the caller's transaction it grows to
//! a fiftieth of the run so far: a short one would free no lock there.
//!
//! The worker is busy for at most `duty_cycle` percent of the time. Each of Synapse's commits also flushes our WAL. So
//! while anyone else writes, a batch aims for a tenth of `batch_time`, and the worker times a flush of its own WAL, and
//! rests until that cost is 5% of the time. `duty_cycle = 100` and the SQL calls take no such rests.

mod rest;
mod size;

pub use rest::{Rest, Start};
pub use size::Pace;
