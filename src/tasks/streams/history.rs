//! Samples of a stream's sequence. They date rows that have no time, and give rates of growth.

use std::time::Duration;

use crate::pg::{DAY, Sql, Timestamp, hooks};
use crate::synapse::Synapse;
use crate::synapse::streams::Stream;

/// Dropping old samples delays a removal by no more than the retention divided by this.
const SAMPLES_PER_DOUBLING_OF_AGE: u32 = 8;

/// Every ordinal up to `ordinal` had been drawn by the time `at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub at: Timestamp,
    pub ordinal: i64,
}

pub struct SequenceHistory {
    stream: &'static Stream,
    /// The sequence's value now.
    pub last_value: i64,
    /// In order of time.
    pub samples: Vec<Sample>,
    went_backward: bool,
}

impl SequenceHistory {
    /// `None` if this release of Synapse lacks the stream.
    pub fn load(synapse: &Synapse, stream: &'static Stream) -> Option<Self> {
        let rows = Sql::as_extension_owner().rows(
            "SELECT observed_at, ordinal FROM synapse_prune.stream_samples WHERE stream = $1 ORDER BY observed_at",
            &[&stream.name],
        );
        let mut samples: Vec<_> = rows.into_iter().map(|(at, ordinal)| Sample { at, ordinal }).collect();
        let last_value = synapse.sequence_value(stream.sequence)?;
        // It may have been lower still before we looked, so no sample can be trusted.
        let went_backward =
            samples.iter().any(|sample| sample.ordinal > last_value) && hooks::guard("sequence_backward");
        if went_backward {
            samples.clear();
        }
        Some(Self { stream, last_value, samples, went_backward })
    }

    pub fn drawn_by(&self, time: Timestamp) -> Option<i64> {
        self.samples.iter().filter(|sample| sample.at <= time).map(|sample| sample.ordinal).max()
    }

    pub fn first_after(&self, time: Timestamp) -> Option<&Sample> {
        self.samples.iter().find(|sample| sample.at > time)
    }

    pub fn first_covering(&self, ordinal: i64) -> Option<&Sample> {
        self.samples.iter().find(|sample| sample.ordinal >= ordinal)
    }

    /// Over the last day, or as much of it as has been sampled.
    pub fn ids_per_day(&self) -> Option<i64> {
        let now = Timestamp::now();
        let base = self.samples.iter().rfind(|sample| sample.at <= now - DAY).or(self.samples.first())?;
        let days = now.since(base.at).max(Duration::from_secs(1)).div_duration_f64(DAY);
        Some((self.last_value.saturating_sub(base.ordinal) as f64 / days) as i64)
    }

    /// After the sequence has gone backward, drops what we knew of the ids that will be drawn again.
    pub fn reset_if_went_backward(&mut self) {
        if !std::mem::take(&mut self.went_backward) {
            return;
        }
        Sql::as_extension_owner().execute(
            "WITH samples AS (DELETE FROM synapse_prune.stream_samples WHERE stream = $1),
                  bookmarks AS (DELETE FROM synapse_prune.stream_bookmarks WHERE stream = $1)
             UPDATE synapse_prune.stream_losses SET ordinal = $2 WHERE stream = $1 AND ordinal > $2",
            &[&self.stream.name, &self.last_value],
        );
    }

    /// Takes a sample if the sequence has moved.
    pub fn sample(&mut self) {
        self.reset_if_went_backward();
        let sample = Sample { at: Timestamp::now(), ordinal: self.last_value };
        if self.samples.last().is_some_and(|last| last.ordinal == self.last_value) {
            return;
        }
        self.samples.push(sample);
        let sql = Sql::as_extension_owner();
        sql.execute(
            "INSERT INTO synapse_prune.stream_samples VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            &[&self.stream.name, &sample.at, &sample.ordinal],
        );
        sql.execute(
            "DELETE FROM synapse_prune.stream_samples WHERE stream = $1 AND observed_at = ANY(ARRAY(
                 SELECT observed_at FROM synapse_prune.stream_samples WHERE stream = $1 AND observed_at = ANY($2)
                 FOR UPDATE SKIP LOCKED))",
            &[&self.stream.name, &samples_to_drop(&self.samples, sample.at)],
        );
    }
}

/// The times of the samples to drop. Time is cut into buckets that widen with age, and each keeps its last sample. The
/// first sample of all stays too, so that a date which a waiting task has reported stays true.
fn samples_to_drop(samples: &[Sample], now: Timestamp) -> Vec<Timestamp> {
    let shares_bucket = |pair: &&[Sample]| {
        let widest = (now.since(pair[0].at) / SAMPLES_PER_DOUBLING_OF_AGE).as_millis().max(128);
        pair[0].at.unix_ms() >> widest.ilog2() == pair[1].at.unix_ms() >> widest.ilog2()
    };
    samples.windows(2).skip(1).filter(shares_bucket).map(|pair| pair[0].at).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn years_of_samples_stay_few_and_dense_enough() {
        let (mut samples, step) = (Vec::new(), 600_000);
        for ordinal in 0..150_000 {
            let at = Timestamp::from_unix_ms(1_800_000_000_000 + ordinal * step);
            samples.push(Sample { at, ordinal });
            if ordinal % 10 == 9 {
                let dropped = samples_to_drop(&samples, at);
                samples.retain(|sample| !dropped.contains(&sample.at));
            }
        }
        assert!(samples.len() < 200 && samples[0].ordinal == 0, "{}", samples.len());
        let now = samples[samples.len() - 1].at;
        for pair in samples.windows(2).filter(|pair| pair[1].ordinal > pair[0].ordinal + 1) {
            assert!(pair[1].at.since(pair[0].at) <= now.since(pair[0].at) / 7);
        }
    }
}
