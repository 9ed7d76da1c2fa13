//! The rows of `prune_explain()`: the large tables, the rest, and whoever has a large share.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::DryRuns;
use super::remedies::{self, MANY_EXTREMITIES};
use super::tables::{self, Line};
use crate::contract;
use crate::pg::transaction::catching;
use crate::pg::{disk, report};
use crate::storage::growth::{ROOM, TABLE};
use crate::storage::room_sizes::RoomSize;
use crate::storage::sizes;
use crate::storage::trend::Trend;
use crate::synapse::Synapse;
use crate::synapse::contents::{self, Cause, Owner};
use crate::{settings, words};

const MOST_TABLES: usize = 8;
const MOST_ROOMS: usize = 3;
const MOST_OWNERS_OF_A_TABLE: i64 = 2;
/// Shares of the database.
const LARGE_TABLE: f64 = 0.02;
const LARGE_ROOM: f64 = 0.1;
/// Of a table. An owner is also named if its rows would make a large table.
const LARGE_OWNER: f64 = 0.25;
/// Of a table. Less than this is not worth a sentence.
const NOTABLE_GAIN: f64 = 0.1;
const PAGES_SAMPLED: f64 = 1000.0;

pub struct Row {
    pub kind: &'static str,
    pub subject: String,
    pub bytes: i64,
    pub bytes_per_day: Option<i64>,
    pub advice: String,
}

struct Explanation<'a> {
    synapse: &'a Synapse,
    database_bytes: i64,
    trend: Trend,
    extremities: Vec<(String, i64)>,
    rows: Vec<Row>,
}

pub fn explain(synapse: &Synapse, budget: Duration) -> Vec<Row> {
    let (deadline, dry_runs) = (Instant::now() + budget, DryRuns::new(synapse));
    let rooms = &dry_runs.samples.rooms(synapse).by_room;
    let extremities =
        catching(|| synapse.rooms_with_extremities(MANY_EXTREMITIES, MOST_ROOMS as i64)).unwrap_or_default();
    let mut explanation = Explanation {
        synapse,
        database_bytes: disk::database_bytes(),
        trend: Trend::read(),
        extremities,
        rows: Vec::new(),
    };
    explanation.add_tables(&tables::lines(&dry_runs, deadline));
    explanation.add_rooms(rooms.iter().map(|(id, size)| (id.as_str(), size)).collect());

    let Explanation { database_bytes, trend, mut rows, .. } = explanation;
    report::notice(format!("The database has {}. {}", words::bytes(database_bytes), trend.sentences()));
    let left_out = sizes::left_out(dry_runs.measured().set_aside());
    if !left_out.is_empty() {
        report::warn(left_out, "");
    }
    rows.sort_by_key(|row| Reverse(row.bytes));
    rows
}

impl Explanation<'_> {
    fn is_share(&self, bytes: i64, share: f64) -> bool {
        bytes as f64 >= self.database_bytes as f64 * share
    }

    /// Their rows add up to the database.
    fn add_tables(&mut self, lines: &[Line]) {
        let is_large = |line: &&Line| self.is_share(line.total_bytes.unwrap_or(0), LARGE_TABLE);
        let large: Vec<_> = lines.iter().take_while(is_large).take(MOST_TABLES).collect();
        let (mut rest, mut growth_of_rest) = (self.database_bytes, self.trend.of_database());
        for line in &large {
            let (bytes, bytes_per_day) =
                (line.total_bytes.unwrap_or(0), self.trend.bytes_per_day(TABLE, &line.relation));
            (rest, growth_of_rest) =
                (rest - bytes, growth_of_rest.map(|rate| (rate - bytes_per_day.unwrap_or(0)).max(0)));
            self.rows.push(Row {
                kind: TABLE,
                subject: line.relation.clone(),
                bytes,
                bytes_per_day,
                advice: advice(line),
            });
            if let Some(cause) = contents::of(&line.relation).and_then(|contents| contents.cause) {
                // The table has its row even if its pages cannot be read.
                let owners = catching(|| self.owners(line, cause)).unwrap_or_default();
                self.rows.extend(owners);
            }
        }
        self.rows.push(Row {
            kind: TABLE,
            subject: format!("({})", words::count((lines.len() - large.len()) as i64, "other table")),
            bytes: rest.max(0),
            bytes_per_day: growth_of_rest,
            advice: "With PostgreSQL's own catalogue. prune_report() lists them.".into(),
        });
    }

    fn owners(&self, line: &Line, cause: Cause) -> Vec<Row> {
        let (Some(table), owner) = (self.synapse.table(&line.relation), cause.owner()) else { return Vec::new() };
        let live_bytes = line.total_bytes.unwrap_or(0) - line.dead_bytes.unwrap_or(0);
        let row = |(key, share): (Vec<String>, f64)| {
            let bytes = (live_bytes as f64 * share) as i64;
            let extremities = self.extremities.iter().find(|(room, _)| *room == key[0]).map(|(_, count)| *count);
            let is_large =
                self.is_share(bytes, LARGE_TABLE) || (share >= LARGE_OWNER && self.is_share(bytes, LARGE_TABLE / 2.0));
            is_large.then(|| {
                let part = format!("{:.0}% of {}.", 100.0 * share, line.relation);
                let remedy = remedies::for_owner(self.synapse, &line.relation, cause, &key, extremities);
                let advice = words::sentences([self.name_of(owner, &key[0]), part, remedy]);
                Row { kind: owner.name(), subject: key.join(" "), bytes, bytes_per_day: None, advice }
            })
        };
        let largest = self.synapse.largest_owners(&table, owner, PAGES_SAMPLED, MOST_OWNERS_OF_A_TABLE);
        largest.into_iter().filter_map(row).collect()
    }

    /// The largest, and any with many forward extremities, unless they have a row already.
    fn add_rooms(&mut self, mut rooms: Vec<(&str, &RoomSize)>) {
        rooms.sort_by_key(|(id, size)| (Reverse(size.total_bytes), *id));
        let large = rooms.iter().take(MOST_ROOMS).filter(|(_, size)| self.is_share(size.total_bytes, LARGE_ROOM));
        let mut chosen: Vec<_> = self.extremities.iter().map(|(id, count)| (id.as_str(), Some(*count))).collect();
        chosen.extend(large.map(|(id, _)| (*id, None)));
        for (id, extremities) in chosen {
            if self.rows.iter().any(|row| row.subject == id) {
                continue;
            }
            let remedy = match extremities {
                Some(count) => remedies::for_extremities(id, count),
                None => catching(|| remedies::for_history(self.synapse, id)).unwrap_or_default(),
            };
            let bytes = rooms.iter().find(|(room, _)| *room == id).map_or(0, |(_, size)| size.total_bytes);
            let part = format!("{}% of the database, spread over its tables.", 100 * bytes / self.database_bytes);
            self.rows.push(Row {
                kind: ROOM,
                subject: id.to_owned(),
                bytes,
                bytes_per_day: self.trend.bytes_per_day(ROOM, id),
                advice: words::sentences([self.name_of(Owner::Room, id), part, remedy]),
            });
        }
    }

    /// A sentence, if the owner is a room with a name. A stranger may have chosen that, so only its plain words show.
    fn name_of(&self, owner: Owner, id: &str) -> String {
        let name = (owner == Owner::Room).then(|| catching(|| self.synapse.room_name(id)).ok()?).flatten();
        let plain = |letter: &char| letter.is_alphanumeric() || " #:.-_".contains(*letter);
        name.map(|name| format!("\"{}\".", name.chars().filter(plain).take(30).collect::<String>())).unwrap_or_default()
    }
}

/// What a table holds, why that stays, and what can go.
fn advice(line: &Line) -> String {
    let about = match contents::of(&line.relation) {
        Some(contents) => contents.about,
        None if line.live_rows.is_none() => "",
        None => "No task knows of rows here that nobody reads.",
    };
    let is_notable = |bytes: &i64| *bytes as f64 >= line.total_bytes.unwrap_or(0) as f64 * NOTABLE_GAIN;
    let gain = |task: Option<&'static str>, bytes: Option<i64>| {
        let (task, size) = (contract::task(task?), words::bytes(bytes.filter(is_notable)?));
        Some(match task.is_on() {
            true => format!("CALL prune_all() frees about {size} of it, by the task {}.", task.name()),
            false if settings::task_is_on(task.name()) => format!("The task {} could free about {size}.", task.name()),
            false => format!("The task {}, which is off, would free about {size}.", task.name()),
        })
    };
    let compressor = contract::task_with(contract::Access::Compress, &line.relation).map(|task| task.name());
    let dead = line.dead_bytes.filter(is_notable).map(|bytes| format!("About {} is dead space.", words::bytes(bytes)));
    let figures = [gain(line.task, line.prunable_bytes), gain(compressor, line.compressible_bytes), dead];
    words::sentences([about.to_owned()].into_iter().chain(figures.into_iter().flatten()).chain(line.sentences.clone()))
}
