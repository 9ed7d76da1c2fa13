//! Remembers surveys, so that an idle round reads no pages, and work that freed nothing is not done again.

use std::time::Duration;

use crate::pg::{Sql, Timestamp, transaction};
use crate::settings;
use crate::storage::parts::{Kind, Part};
use crate::storage::survey::{Survey, Surveyor};

/// In case the server counts no changes (`track_counts`).
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct CachedEstimate {
    /// The last survey, if too few rows have changed since to matter.
    pub current: Option<Survey>,
    /// The free space that a survey still found after all work on the file was done.
    pub residual: i64,
    /// How much the file has grown back since it was shrunk within the last week.
    pub regrown: i64,
    last_slack: i64,
}

impl CachedEstimate {
    pub fn survey_afresh(&self, part: &Part, surveyor: &mut Surveyor) -> Survey {
        let mut survey = surveyor.survey(part);
        // Such an index is judged by its table, and stays as it is when the table shrinks.
        if part.is_opaque {
            survey.slack = survey.slack.max(self.last_slack).min(survey.size);
        }
        survey
    }
}

pub fn read(part: &Part) -> CachedEstimate {
    let found: Option<(Timestamp, i64, _, _, _, _, _, _)> = Sql::as_extension_owner().optional(
        "SELECT surveyed_at, changes, size, slack, empty_end, unvacuumed, residual,
                CASE WHEN shrunk_at > now() - interval '7 days'
                     THEN greatest(least($3, shrunk_from) - shrunk_to, 0) ELSE 0 END
         FROM synapse_prune.surveys WHERE relation = $1 AND filenode = $2",
        &[&part.oid, &part.filenode, &part.bytes],
    );
    let Some((surveyed_at, changes, size, slack, empty_end, unvacuumed, residual, regrown)) = found else {
        return CachedEstimate::default();
    };
    let tolerated_changes = part.rows.max(0) * settings::RECLAIM_MIN_PERCENT.get() / 100 / 4;
    let has_changed = !(0..=tolerated_changes).contains(&(count_changes(part) - changes)) || part.bytes < size;
    let is_current = !has_changed && Timestamp::now().since(surveyed_at) < MAX_AGE;
    CachedEstimate {
        current: is_current.then_some(Survey { size, slack, empty_end, unvacuumed, ..Survey::default() }),
        // For an index it is the estimate's own error, which lasts; a table's gaps change with its rows.
        residual: if is_current || part.kind == Kind::Index { residual } else { 0 },
        regrown,
        last_slack: slack,
    }
}

/// Rows ever deleted from the table or replaced in it, with those that this process has yet to report.
fn count_changes(part: &Part) -> i64 {
    Sql::as_extension_owner().one(
        "SELECT pg_stat_get_tuples_deleted($1) + pg_stat_get_xact_tuples_deleted($1)
              + pg_stat_get_tuples_updated($1) + pg_stat_get_xact_tuples_updated($1)",
        &[&part.table],
    )
}

/// On a full disk the work must go on without this, so an error is dropped.
pub fn write(part: &Part, survey: &Survey, residual: i64) {
    let _ = transaction::catching(|| {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.surveys AS s VALUES ($1, $2, clock_timestamp(), $3, $4, $5, $6, $7, $8)
             ON CONFLICT (relation) DO UPDATE
             SET filenode = $2, surveyed_at = excluded.surveyed_at, changes = $3, size = $4, slack = $5,
                 empty_end = $6, unvacuumed = $7, residual = $8,
                 shrunk_at = CASE WHEN s.filenode = $2 THEN s.shrunk_at END",
            &[
                &part.oid,
                &part.filenode,
                &count_changes(part),
                &survey.size,
                &survey.slack,
                &survey.empty_end,
                &survey.unvacuumed,
                &residual,
            ],
        )
    });
}

/// [`write`], for a file that had `size_before` when the run began.
pub fn write_after_work(part: &Part, survey: &Survey, residual: i64, size_before: i64) {
    write(part, survey, residual);
    let _ = transaction::catching(|| {
        Sql::as_extension_owner().execute(
            "WITH gone AS (DELETE FROM synapse_prune.surveys
                           WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relation OFFSET 0))
             UPDATE synapse_prune.surveys SET shrunk_at = surveyed_at, shrunk_from = $2, shrunk_to = size
             WHERE relation = $1 AND size < $2",
            &[&part.oid, &size_before],
        )
    });
}
