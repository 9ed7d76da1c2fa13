//! Safe wrappers around the server: the only place for `unsafe`.
//!
//! Everything here runs on the backend's one thread, which pgrx checks on each call. A PostgreSQL
//! error unwinds through Rust like a panic; outside this module, only [`transaction::attempt`] stops it.
#![allow(unsafe_code)]
#![allow(clippy::disallowed_methods, reason = "they are defined here")]

pub mod activity;
pub mod bgworker;
mod buffer;
mod defaults;
pub mod disk;
pub mod guc;
pub mod hooks;
pub mod link;
mod literal_sql;
pub mod lock;
pub mod lock_wait;
pub mod maintenance;
pub mod publishing;
mod raw_text;
pub mod report;
pub mod scan;
pub mod server;
pub mod shared_status;
pub mod snapshots;
mod sql;
mod time;
mod timer;
pub mod transaction;
mod values;

pub use literal_sql::LiteralSql;
pub use pgrx::pg_sys::Oid;
pub use raw_text::RawText;
pub use sql::{Sql, extension_owner, quote_identifier, quote_literal};
pub use time::{DAY, Timestamp, parse_interval};
pub use values::{Arg, Fields, Row, as_text};

/// Makes a property test try the same cases in each run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
