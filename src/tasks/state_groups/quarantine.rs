//! Removed groups, kept compressed for `synapse_prune.quarantine`. A row is a quarantine row: the groups of one batch.
//!
//! Format 1 is a `Vec<StoredGroup>` in postcard's encoding, in one zstd frame with a checksum.

use std::io::{BufWriter, Write};

use super::graph::GroupSet;
use crate::pg::report::{self, Code};
use crate::pg::{Sql, Timestamp};
use crate::synapse::state_store::StoredGroup;

const FORMAT: i16 = 1;
const ZSTD_LEVEL: i32 = 1;
/// A little more than a row takes in a quarantine row: an event id is 32 random bytes.
pub const BYTES_PER_ROW: i64 = 60;

pub fn store(mut groups: Vec<StoredGroup>) {
    if groups.is_empty() {
        return;
    }
    // A room's snapshots repeat each other, so they compress best side by side.
    groups.sort_unstable_by(|a, b| (&a.room, a.id).cmp(&(&b.room, b.id)));
    Sql::as_extension_owner().execute(
        "INSERT INTO synapse_prune.quarantine (id, removed_at, checked_at, size, groups, format, payload)
         SELECT coalesce(max(id), 0) + 1, $1, $1, $2, $3, $4, $5 FROM synapse_prune.quarantine",
        &[&Timestamp::now(), &(groups.len() as i32), &ids(&groups).to_bytes(), &FORMAT, &encode(&groups)],
    );
}

pub fn members(quarantine_row: i64) -> GroupSet {
    GroupSet::from_bytes(
        &Sql::as_extension_owner()
            .one::<Vec<u8>>("SELECT groups FROM synapse_prune.quarantine WHERE id = $1", &[&quarantine_row]),
    )
}

/// Each quarantine row, with its members.
pub fn all_members() -> impl Iterator<Item = (i64, GroupSet)> {
    let page = |from: i64| -> Option<Vec<(i64, Vec<u8>)>> {
        let query = "SELECT id, groups FROM synapse_prune.quarantine WHERE id >= $1 ORDER BY id LIMIT 500";
        Some(Sql::as_extension_owner().rows(query, &[&from])).filter(|rows| !rows.is_empty())
    };
    let pages = std::iter::successors(page(0), move |rows| page(rows.last()?.0 + 1));
    pages.flatten().map(|(id, groups)| (id, GroupSet::from_bytes(&groups)))
}

/// Nothing, if the quarantine row has been emptied.
pub fn open(quarantine_row: i64) -> Vec<StoredGroup> {
    let query = "SELECT format, payload FROM synapse_prune.quarantine WHERE id = $1";
    let Some((format, payload)) = Sql::as_extension_owner().optional::<(i16, Vec<u8>)>(query, &[&quarantine_row])
    else {
        return Vec::new();
    };
    decode(&payload).filter(|_| format == FORMAT).unwrap_or_else(|| {
        report::fail(
            Code::ERRCODE_DATA_CORRUPTED,
            format!("could not read row {quarantine_row} of the quarantine"),
            format!(
                "To go on without it, run DELETE FROM synapse_prune.quarantine WHERE id = {quarantine_row} as a superuser."
            ),
        )
    })
}

/// Leaves only these groups in the quarantine row.
pub fn rewrite(quarantine_row: i64, groups: &[StoredGroup]) {
    if groups.is_empty() {
        Sql::as_extension_owner().execute("DELETE FROM synapse_prune.quarantine WHERE id = $1", &[&quarantine_row]);
    } else {
        Sql::as_extension_owner().execute(
            "UPDATE synapse_prune.quarantine SET size = $2, groups = $3, format = $4, payload = $5 WHERE id = $1",
            &[&quarantine_row, &(groups.len() as i32), &ids(groups).to_bytes(), &FORMAT, &encode(groups)],
        );
    }
}

fn ids(groups: &[StoredGroup]) -> GroupSet {
    groups.iter().map(|group| group.id).collect()
}

fn encode(groups: &[StoredGroup]) -> Vec<u8> {
    let compress = || -> Result<_, Box<dyn std::error::Error>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.window_log(22)?;
        postcard::to_io(groups, BufWriter::with_capacity(1 << 17, &mut encoder))?.flush()?;
        Ok(encoder.finish()?)
    };
    compress().expect("compressing in memory cannot fail")
}

fn decode(payload: &[u8]) -> Option<Vec<StoredGroup>> {
    postcard::from_bytes(&zstd::decode_all(payload).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Vec<StoredGroup> {
        let rows = vec![("t".into(), String::new(), "$é".into())];
        vec![StoredGroup { id: 300, room: Some("!r".into()), label: None, parents: vec![7], rows }]
    }

    #[test]
    fn format_1_stays_as_it_is() {
        let plain = zstd::decode_all(encode(&sample()).as_slice()).unwrap();
        assert_eq!(plain, b"\x01\xd8\x04\x01\x02!r\x00\x01\x0e\x01\x01t\x00\x03$\xc3\xa9");
        assert_eq!(decode(&encode(&sample())), Some(sample()));
    }

    #[test]
    fn a_flipped_bit_never_gives_other_groups() {
        let payload = encode(&sample());
        for at in 0..payload.len() {
            let mut damaged = payload.clone();
            damaged[at] ^= 1;
            assert!(decode(&damaged).is_none_or(|groups| groups == sample()), "byte {at}");
        }
    }
}
