//! Keeps a Synapse homeserver's database small while it runs.
//!
//! Imports run one way, from the top of this list to the bottom:
//!
//! - [`api`]: the SQL-callable functions. [`worker`]: the launcher and the per-database worker.
//! - [`registry`]: the list of tasks. [`tasks`]: what is removed, and why that is safe.
//! - [`reports`], [`doctor`]: the plan and the reports; the findings of `prune_check()`.
//! - [`engine`]: runs a task batch by batch, and records what came of it.
//! - [`contract`]: what a task declares. [`storage`]: sizes, samples and free space.
//! - [`synapse`]: what we assume about Synapse's schema, and the checks of it.
//! - [`outcome`]: what came of some work, and every reason that a user can be given.
//! - [`settings`], [`words`]: the `synapse_prune.*` settings; numbers in sentences.
//! - [`pg`]: safe wrappers around the server. The only place for `unsafe`.

mod api;
mod contract;
mod doctor;
mod engine;
mod outcome;
mod pg;
mod registry;
mod reports;
mod schema;
mod settings;
mod storage;
mod synapse;
mod tasks;
mod words;
mod worker;

#[cfg(all(test, feature = "pg_test"))]
use schema::pg_test;

pgrx::pg_module_magic!(name, version);

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    contract::register(registry::tasks());
    if pg::server::is_preloading() {
        worker::register();
    }
}
