//! What the daily sizes say: how fast things grow, and when the disk will be full.

use std::collections::BTreeMap;
use std::time::Duration;

use super::growth::{DATABASE, FREE_SPACE, ROOM};
use crate::pg::{DAY, Sql, Timestamp, disk};
use crate::words;

/// The last so many changes count, of those in the last so many days. Calls may be a week apart.
const CHANGES_COUNTED: usize = 7;
const DAYS_READ: i32 = 60;
const LEAST_DAYS: i64 = 2;
const FAR_OFF: Duration = DAY.saturating_mul(3650);

/// From one record to the next.
#[derive(Clone, Copy)]
struct Change {
    days: i64,
    bytes: i64,
}

pub struct Trend {
    /// By kind and subject. For the database and the disk, what we gave back counts as if it had stayed.
    bytes_per_day: BTreeMap<(String, String), i64>,
    pub given_back_last_week: i64,
}

impl Trend {
    pub fn read() -> Self {
        let sql = Sql::as_extension_owner();
        let series: Vec<(String, String, Vec<i64>, Vec<i64>)> = sql.rows(
            "SELECT kind, CASE WHEN kind IN ($1, $2) THEN '' ELSE subject END,
                    array_agg((day - current_date)::bigint ORDER BY day),
                    array_agg(CASE kind WHEN $1 THEN given_back + bytes WHEN $2 THEN given_back - bytes ELSE bytes END
                              ORDER BY day)
             FROM synapse_prune.sizes WHERE day >= current_date - $3
             GROUP BY 1, 2 HAVING max(day) = (SELECT max(day) FROM synapse_prune.sizes)",
            &[&DATABASE, &FREE_SPACE, &DAYS_READ],
        );
        let rate = |(kind, subject, days, bytes): (String, String, Vec<i64>, Vec<i64>)| {
            let change = |at: usize| Change { days: days[at] - days[at - 1], bytes: bytes[at] - bytes[at - 1] };
            let changes: Vec<_> = (1..days.len()).rev().take(CHANGES_COUNTED).map(change).collect();
            let rate = if [FREE_SPACE, ROOM].contains(&kind.as_str()) { median(&changes) } else { mean_rise(&changes) };
            Some(((kind, subject), rate?))
        };
        let given_back_last_week = sql.one(
            "SELECT coalesce((SELECT sum(total_bytes_given_back) FROM synapse_prune.last_runs) - min(given_back),
                             0)::bigint
             FROM synapse_prune.sizes WHERE day >= current_date - 7",
            &[],
        );
        Self { bytes_per_day: series.into_iter().filter_map(rate).collect(), given_back_last_week }
    }

    /// `None` if it is too early to tell.
    pub fn bytes_per_day(&self, kind: &str, subject: &str) -> Option<i64> {
        self.bytes_per_day.get(&(kind.to_owned(), subject.to_owned())).copied()
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = (&str, i64)> {
        let chosen = self.bytes_per_day.iter().filter(move |((each, _), _)| each == kind);
        chosen.map(|((_, subject), rate)| (subject.as_str(), *rate))
    }

    pub fn of_database(&self) -> Option<i64> {
        self.bytes_per_day(DATABASE, "")
    }

    /// Other files may fill it faster than the database does.
    fn of_disk(&self) -> Option<i64> {
        self.of_database().max(self.bytes_per_day(FREE_SPACE, ""))
    }

    /// `None` if it is too early to tell, or over ten years away.
    pub fn disk_full_at(&self) -> Option<Timestamp> {
        let days = disk::free_for_data()? as f64 / self.of_disk().filter(|rate| *rate > 0)? as f64;
        let left = Duration::try_from_secs_f64(days * DAY.as_secs_f64()).ok().filter(|left| *left < FAR_OFF)?;
        Some(Timestamp::now() + left)
    }

    pub fn sentences(&self) -> String {
        let growth = self.of_database().map(|rate| format!("The database grows by {} a day.", words::bytes(rate)));
        let forecast = match (self.of_disk(), self.disk_full_at()) {
            (None, _) => "It is too early to tell when the disk will be full: that takes the sizes of three days, \
                          which the worker and prune_all() record."
                .into(),
            (Some(rate), Some(at)) => {
                format!("At {} a day, the disk will be full on {}.", words::bytes(rate), at.date())
            }
            (Some(_), None) => "At the present rate, the disk will last over ten years.".into(),
        };
        let given_back =
            format!("In the last week, {} went back to the file system.", words::bytes(self.given_back_last_week));
        words::sentences([growth.unwrap_or_default(), forecast, given_back])
    }
}

/// For files, which shrink only when somebody shrinks them. Such a day says nothing about their growth.
fn mean_rise(changes: &[Change]) -> Option<i64> {
    let rises = changes.iter().filter(|change| change.bytes >= 0);
    let (days, bytes) = rises.fold((0, 0), |sum, change| (sum.0 + change.days, sum.1 + change.bytes));
    (days >= LEAST_DAYS).then(|| bytes / days)
}

/// For sizes that also jump: samples, and a disk that has backups and WAL.
fn median(changes: &[Change]) -> Option<i64> {
    let mut rates: Vec<_> = changes.iter().map(|change| change.bytes / change.days.max(1)).collect();
    rates.sort_unstable();
    (rates.len() as i64 >= LEAST_DAYS).then(|| rates[(rates.len() - 1) / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn daily<const N: usize>(bytes: [i64; N]) -> [Change; N] {
        bytes.map(|bytes| Change { days: 1, bytes })
    }

    #[test]
    fn shrinking_and_single_jumps_do_not_hide_a_trend() {
        assert_eq!(mean_rise(&daily([-900, -800, 10, -700, 14])), Some(12));
        assert_eq!(mean_rise(&[Change { days: 7, bytes: 70 }]), Some(10));
        assert_eq!(median(&daily([10, 5000, 10, -4000, 11])), Some(10));
        assert_eq!(median(&daily([1000, 10])), Some(10));
        assert_eq!([mean_rise(&daily([10])), mean_rise(&daily([10, -1])), median(&daily([10]))], [None; 3]);
    }
}
