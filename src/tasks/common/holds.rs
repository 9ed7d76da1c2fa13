//! Holds: an outside reader's claim on the rows after its position.
//!
//! A batch locks the table of holds in SHARE mode before it reads them, and keeps the lock until it commits. Taking a
//! hold waits for that lock, and only then asks what has been pruned. So either the batch sees the hold, or the hold
//! sees the batch.

use std::time::Duration;

use crate::contract;
use crate::outcome::Outcome;
use crate::pg::{LiteralSql, Sql, Timestamp, hooks, transaction};
use crate::synapse::streams::Stream;

const WAIT_FOR_BATCH: Duration = Duration::from_secs(60);

pub struct Hold {
    pub name: String,
    pub stream_id: i64,
    pub expires_at: Timestamp,
}

/// A snapshot taken before the lock would hide what the other side has just committed.
pub fn require_fresh_snapshots() -> Result<(), Outcome> {
    contract::check_isolation("stream_isolation")
}

/// Keeps new holds out until this transaction ends.
pub fn lock_table() -> Result<(), Outcome> {
    require_fresh_snapshots()?;
    if hooks::guard("hold_lock") {
        Sql::as_extension_owner().execute("LOCK synapse_prune.stream_holds IN SHARE MODE", &[]);
    }
    Ok(())
}

/// The holds that have not expired.
pub fn on(stream: &Stream) -> Vec<Hold> {
    let rows = Sql::as_extension_owner().rows(
        "SELECT name, stream_id, expires_at FROM synapse_prune.stream_holds
         WHERE stream = $1 AND expires_at > clock_timestamp() ORDER BY name",
        &[&stream.name],
    );
    rows.into_iter().map(|(name, stream_id, expires_at)| Hold { name, stream_id, expires_at }).collect()
}

/// Takes or moves a hold, once the batches in flight have committed. Returns how many holds there are now.
pub fn take(stream: &Stream, hold: &Hold) -> i64 {
    let sql = Sql::as_extension_owner().with_lock_timeout(WAIT_FOR_BATCH);
    sql.execute(
        "INSERT INTO synapse_prune.stream_holds VALUES ($1, $2, $3, $4)
         ON CONFLICT (name, stream) DO UPDATE SET stream_id = $3, expires_at = $4",
        &[&hold.name, &stream.name, &hold.stream_id, &hold.expires_at],
    );
    delete_expired(&sql);
    sql.one("SELECT count(*) FROM synapse_prune.stream_holds", &[])
}

/// Otherwise expired holds would appear in dumps. If a batch has the lock, the next round does it.
pub fn forget_expired() {
    let sql = Sql::as_extension_owner();
    if sql.one("SELECT EXISTS (SELECT FROM synapse_prune.stream_holds WHERE expires_at < now())", &[]) {
        let _ = transaction::catching(|| delete_expired(&sql));
    }
}

fn delete_expired(sql: &LiteralSql) {
    sql.execute(
        "DELETE FROM synapse_prune.stream_holds WHERE (name, stream) IN (
             SELECT name, stream FROM synapse_prune.stream_holds WHERE expires_at < now() FOR UPDATE SKIP LOCKED)",
        &[],
    );
}

/// Whether there was a hold of this name that had not expired.
pub fn release(name: &str) -> bool {
    let text = "DELETE FROM synapse_prune.stream_holds WHERE name = $1 RETURNING expires_at > clock_timestamp()";
    Sql::as_extension_owner().with_lock_timeout(WAIT_FOR_BATCH).rows(text, &[&name]).contains(&true)
}
