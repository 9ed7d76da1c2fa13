//! How far each writer has got in a stream.

use std::collections::BTreeMap;

use super::{Rows, Stream};
use crate::outcome::Outcome;
use crate::synapse::Synapse;

/// No deployment comes near this; it bounds memory and probes.
pub const MAX_WRITERS: usize = 1000;
const NEWEST_ROWS_READ: i64 = 1000;

/// Each writer's last committed id, by its name.
pub type Positions = BTreeMap<String, i64>;

pub fn read(synapse: &Synapse, stream: &Stream) -> Result<Positions, Outcome> {
    if stream.has_positions {
        synapse.require("stream_positions")?;
        let text = "SELECT instance_name, stream_id FROM $schema.stream_positions WHERE stream_name = $1 LIMIT $2";
        return Ok(synapse.sql.rows(text, &[&stream.name, &(MAX_WRITERS as i64)]).into_iter().collect());
    }
    let mut positions = Positions::new();
    for entry in stream.tables() {
        if let Some(rows) = Rows::open(synapse, entry)? {
            positions.extend(rows.newest_by_index().unwrap_or_else(|| rows.newest_in_last_rows()));
        }
    }
    Ok(positions)
}

impl Rows<'_> {
    /// One probe for each writer, if there is an index for it. A backward scan avoids the dead entries of pruned rows.
    pub fn newest_by_index(&self) -> Option<Positions> {
        let text = self.sql(
            "WITH RECURSIVE hop (writer, id) AS (
                 (SELECT t.instance_name, $id FROM $table WHERE t.instance_name IS NOT NULL
                  ORDER BY 1 DESC, 2 DESC LIMIT 1)
                 UNION ALL
                 SELECT next.* FROM hop, LATERAL (SELECT t.instance_name, $id FROM $table
                                                  WHERE t.instance_name < hop.writer
                                                  ORDER BY 1 DESC, 2 DESC LIMIT 1) next)
             SELECT writer, id::bigint FROM hop LIMIT $1",
        );
        let has_index = self.table.has_index(&["instance_name", self.entry.id]);
        has_index.then(|| self.synapse.sql.rows(&text, &[&(MAX_WRITERS as i64)]).into_iter().collect())
    }

    fn newest_in_last_rows(&self) -> Positions {
        let text = self.sql(
            "SELECT writer, max(id)::bigint
             FROM (SELECT $writer AS writer, $id AS id FROM $table WHERE $id IS NOT NULL ORDER BY $id DESC LIMIT $1) last
             GROUP BY writer",
        );
        self.synapse.sql.rows(&text, &[&NEWEST_ROWS_READ]).into_iter().collect()
    }
}
