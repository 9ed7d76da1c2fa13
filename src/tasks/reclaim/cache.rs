//! Remembers surveys, so that an idle round reads no pages, and work that did not pay is not done again.

use std::time::Duration;

use super::parts::{Kind, Part};
use super::survey::Survey;
use crate::pg::{Moment, Sql, transaction};
use crate::settings;

/// In case the server counts no changes (`track_counts`).
const LONGEST_TRUST: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct CachedEstimate {
    /// The last survey, if too little has happened since to change the verdict.
    pub current: Option<Survey>,
    /// What the estimate still promised when all had been done.
    pub stubborn: i64,
}

pub fn read(part: &Part) -> CachedEstimate {
    let found: Option<(Moment, i64, _, _, _, _, _)> = Sql::private().optional(
        "SELECT surveyed_at, changes, size, slack, empty_end, unvacuumed, stubborn
         FROM synapse_prune.surveys WHERE relation = $1 AND filenode = $2",
        &[&part.oid, &part.filenode],
    );
    found.map_or_else(CachedEstimate::default, |(at, changes, size, slack, empty_end, unvacuumed, stubborn)| {
        let tolerated = part.rows.max(0) * settings::RECLAIM_MIN_PERCENT.get() / 100 / 4;
        let holds = (0..=tolerated).contains(&(count_changes(part) - changes))
            && part.bytes >= size
            && Moment::now().since(at) < LONGEST_TRUST;
        let survey = Survey { size, slack, empty_end, unvacuumed, ..Survey::default() };
        // For an index it is the estimate's own error, which lasts; a table's gaps change with its rows.
        CachedEstimate {
            current: holds.then_some(survey),
            stubborn: if holds || part.kind == Kind::Index { stubborn } else { 0 },
        }
    })
}

/// Rows ever deleted from the table or replaced in it, with those that this process has yet to report.
fn count_changes(part: &Part) -> i64 {
    Sql::private().one(
        "SELECT pg_stat_get_tuples_deleted($1) + pg_stat_get_xact_tuples_deleted($1)
              + pg_stat_get_tuples_updated($1) + pg_stat_get_xact_tuples_updated($1)",
        &[&part.table],
    )
}

/// On a full disk the work must go on without this, so an error is dropped.
pub fn write(part: &Part, survey: &Survey, stubborn: i64) {
    let _ = transaction::catching(|| {
        Sql::private().execute(
            "WITH gone AS (DELETE FROM synapse_prune.surveys
                           WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relation OFFSET 0))
             INSERT INTO synapse_prune.surveys VALUES ($1, $2, clock_timestamp(), $3, $4, $5, $6, $7, $8)
             ON CONFLICT (relation) DO UPDATE
             SET filenode = $2, surveyed_at = excluded.surveyed_at, changes = $3, size = $4, slack = $5,
                 empty_end = $6, unvacuumed = $7, stubborn = $8",
            &[
                &part.oid,
                &part.filenode,
                &count_changes(part),
                &survey.size,
                &survey.slack,
                &survey.empty_end,
                &survey.unvacuumed,
                &stubborn,
            ],
        )
    });
}
