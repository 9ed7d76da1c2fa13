//! Removed groups, kept compressed for `synapse_prune.quarantine`. Each row holds one batch's groups.
//!
//! Format 1 is a `Vec<StoredGroup>` in postcard's encoding, in one zstd frame with a checksum. The other columns are
//! derived from that payload. A damaged row loses only its own groups: no function here raises an error for it.

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};

use super::graph::GroupSet;
use crate::pg::{Arg, Row, Sql, Timestamp, transaction};
use crate::synapse::state_store::StoredGroup;

const FORMAT: i16 = 1;
const ZSTD_LEVEL: i32 = 1;
/// Slightly more than a state row takes in the quarantine: an event id is 32 random bytes.
pub const BYTES_PER_ROW: i64 = 60;

/// What must exist before the groups of a quarantine row can be restored.
pub struct Dependencies {
    pub rooms: Vec<String>,
    /// Those that are not in the same quarantine row.
    pub parents: GroupSet,
}

impl Dependencies {
    fn of(groups: &[StoredGroup]) -> Self {
        let mut parents: GroupSet = groups.iter().flat_map(|group| &group.parents).copied().collect();
        parents.remove_all(&ids(groups));
        Self { rooms: Self::rooms_of(groups), parents }
    }

    pub fn rooms_of(groups: &[StoredGroup]) -> Vec<String> {
        let rooms: BTreeSet<_> = groups.iter().filter_map(StoredGroup::room_id).collect();
        rooms.into_iter().map(Into::into).collect()
    }
}

pub fn store(groups: Vec<StoredGroup>) {
    if !groups.is_empty() {
        write(
            "INSERT INTO synapse_prune.quarantine (id, removed_at, checked_at, size, groups, format, payload, rooms, parents)
             SELECT coalesce(max(id), 0) + 1, $1, $1, $2, $3, $4, $5, $6, $7 FROM synapse_prune.quarantine",
            &Timestamp::now(),
            groups,
        );
    }
}

/// Leaves only these groups in the quarantine row.
pub fn rewrite(quarantine_row: i64, groups: Vec<StoredGroup>) {
    if groups.is_empty() {
        return delete(quarantine_row);
    }
    write(
        "UPDATE synapse_prune.quarantine SET size = $2, groups = $3, format = $4, payload = $5, rooms = $6, parents = $7
         WHERE id = $1",
        &quarantine_row,
        groups,
    );
}

pub fn delete(quarantine_row: i64) {
    Sql::as_extension_owner().execute("DELETE FROM synapse_prune.quarantine WHERE id = $1", &[&quarantine_row]);
}

fn write(statement: &'static str, first: &dyn Arg, mut groups: Vec<StoredGroup>) {
    // A room's snapshots repeat each other, so they compress best side by side.
    groups.sort_unstable_by(|a, b| (&a.room, a.id).cmp(&(&b.room, b.id)));
    let Dependencies { rooms, parents } = Dependencies::of(&groups);
    Sql::as_extension_owner().execute(
        statement,
        &[
            first,
            &(groups.len() as i32),
            &ids(&groups).to_bytes(),
            &FORMAT,
            &encode(&groups),
            &rooms,
            &parents.to_bytes(),
        ],
    );
}

/// `None` if the server finds the stored values damaged.
fn read<R: Row>(query: &'static str, quarantine_row: i64) -> Option<Vec<R>> {
    match transaction::catching(|| Sql::as_extension_owner().rows(query, &[&quarantine_row])) {
        Err(error) if !error.sqlstate().starts_with("XX") => error.raise(),
        rows => rows.ok(),
    }
}

/// Empty if the quarantine row has been deleted, and `None` if it is damaged.
pub fn read_groups(quarantine_row: i64) -> Option<Vec<StoredGroup>> {
    match read::<(i16, Vec<u8>)>("SELECT format, payload FROM synapse_prune.quarantine WHERE id = $1", quarantine_row)?
        .pop()
    {
        Some((format, payload)) => decode(&payload).filter(|_| format == FORMAT),
        None => Some(Vec::new()),
    }
}

pub fn group_ids(quarantine_row: i64) -> GroupSet {
    let stored = read::<Vec<u8>>("SELECT groups FROM synapse_prune.quarantine WHERE id = $1", quarantine_row);
    let parsed = stored.and_then(|rows| GroupSet::try_from_bytes(rows.first()?));
    parsed.unwrap_or_else(|| ids(&read_groups(quarantine_row).unwrap_or_default()))
}

pub fn all_group_ids() -> impl Iterator<Item = (i64, GroupSet)> {
    let page = |from: i64| {
        let with_groups = "SELECT id, groups FROM synapse_prune.quarantine WHERE id >= $1 ORDER BY id LIMIT 500";
        let without = "SELECT id, ''::bytea FROM synapse_prune.quarantine WHERE id >= $1 ORDER BY id LIMIT 500";
        let rows: Vec<(i64, Vec<u8>)> =
            read(with_groups, from).unwrap_or_else(|| Sql::as_extension_owner().rows(without, &[&from]));
        Some(rows).filter(|rows| !rows.is_empty())
    };
    let pages = std::iter::successors(page(0), move |rows| page(rows.last()?.0 + 1));
    pages.flatten().map(|(id, groups)| (id, GroupSet::try_from_bytes(&groups).unwrap_or_else(|| group_ids(id))))
}

/// `None` if the row is damaged. Fills in `rooms` and `parents` for a row from before 0.3.0, which lacks them.
pub fn dependencies(quarantine_row: i64) -> Option<Dependencies> {
    let query = "SELECT rooms, parents FROM synapse_prune.quarantine WHERE id = $1 AND rooms IS NOT NULL";
    let stored = read::<(Vec<String>, Vec<u8>)>(query, quarantine_row).and_then(|mut rows| rows.pop());
    if let Some((rooms, parents)) = stored
        && let Some(parents) = GroupSet::try_from_bytes(&parents)
    {
        return Some(Dependencies { rooms, parents });
    }
    let dependencies = Dependencies::of(&read_groups(quarantine_row)?);
    Sql::as_extension_owner().execute(
        "UPDATE synapse_prune.quarantine SET rooms = $2, parents = $3 WHERE id = $1",
        &[&quarantine_row, &dependencies.rooms, &dependencies.parents.to_bytes()],
    );
    Some(dependencies)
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
    use crate::pg::RawText;

    fn sample() -> Vec<StoredGroup> {
        let text = |bytes: &[u8]| RawText(bytes.to_vec());
        let rows = vec![[text(b"t"), text(b""), text(b"$\xc3\xf8")]];
        vec![StoredGroup { id: 300, room: Some(text(b"!r")), label: None, parents: vec![7], rows }]
    }

    #[test]
    fn format_1_stays_as_it_is() {
        let plain = zstd::decode_all(encode(&sample()).as_slice()).unwrap();
        assert_eq!(plain, b"\x01\xd8\x04\x01\x02!r\x00\x01\x0e\x01\x01t\x00\x03$\xc3\xf8");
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
