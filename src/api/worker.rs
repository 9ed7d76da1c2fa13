//! `prune_worker_start()`.

use pgrx::prelude::*;

use crate::outcome::OrRaise;
use crate::worker;

#[pg_extern(sql = false)]
fn prune_worker_start() -> bool {
    super::require_current_install();
    worker::start().or_raise()
}
