//! The metrics, as Prometheus's text for `prune_metrics()` and as the rows of `prune_metric_samples`.
//!
//! A monitor is needed most when something is wrong, so a part that cannot be read is left out and said to be so.

use pgrx::JsonB;
use pgrx::prelude::*;

use crate::outcome::Status;
use crate::pg::{Oid, Sql, Timestamp, disk, server, shared_status, transaction};
use crate::settings;
use crate::storage::growth::TABLE;
use crate::storage::trend::Trend;
use crate::synapse::Synapse;
use crate::worker::state;

const LARGEST_TABLES: i64 = 10;

/// A metric's name without the prefix, and its help. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str);

/// Metrics that one statement reads. Each row has an array of the labels' values, and one of the metrics' values.
/// `$1` lists the statuses, and `$2` the [`watched_tables`].
struct Part {
    name: &'static str,
    labels: &'static [&'static str],
    metrics: &'static [Metric],
    query: &'static str,
}

const PARTS: &[Part] = &[
    Part {
        name: "statuses",
        labels: &["task", "status"],
        metrics: &[("task_status", "1 for the status that the task is in, 0 for the others.")],
        query: "SELECT ARRAY[task, possible], ARRAY[(status = possible)::int::bigint]
                FROM synapse_prune.task_status(), unnest($1) possible ORDER BY 1",
    },
    Part {
        name: "reasons",
        labels: &["task", "reason"],
        metrics: &[("task_reason", "1 for the reason that the task gives for its status, if it gives one.")],
        query: "SELECT ARRAY[task, reason], ARRAY[1::bigint]
                FROM synapse_prune.task_status() JOIN synapse_prune.last_runs USING (task, status, detail)
                WHERE reason IS NOT NULL ORDER BY 1",
    },
    Part {
        name: "tasks",
        labels: &["task"],
        metrics: &[
            ("task_rows_removed_total", "Rows that the task has removed."),
            ("task_rows_remaining", "An estimate of the rows that the task has yet to remove."),
            ("task_last_run_timestamp_seconds", "When the task last ran."),
            ("task_last_progress_timestamp_seconds", "When it last removed a row or had nothing to do; 0 if never."),
            ("task_waits_until_timestamp_seconds", "When the task's waiting ends, if that is known."),
        ],
        query: "SELECT ARRAY[task],
                       ARRAY[total_rows_removed, remaining, extract(epoch FROM last_run),
                             coalesce(extract(epoch FROM last_progress), 0),
                             CASE status WHEN 'waiting' THEN extract(epoch FROM waits_until) END]::bigint[]
                FROM synapse_prune.task_status()",
    },
    Part {
        name: "state_groups",
        labels: &[],
        metrics: &[
            ("state_groups_marked", "State groups that are marked for removal."),
            ("state_groups_quarantined", "Removed state groups that prune_undo() can bring back."),
            ("quarantine_bytes", "The size of the quarantine on disk."),
        ],
        query: "SELECT '{}'::text[], ARRAY[(SELECT coalesce(sum(size), 0) FROM synapse_prune.ledger
                                            WHERE event_position IS NOT NULL),
                                           (SELECT coalesce(sum(size), 0) FROM synapse_prune.quarantine),
                                           pg_total_relation_size('synapse_prune.quarantine')]",
    },
    Part {
        name: "database",
        labels: &[],
        metrics: &[
            ("database_bytes", "The size of the database on disk."),
            ("given_back_bytes_total", "Bytes that have been given back to the file system."),
            ("reclaimable_bytes", "Dead space that the last run of the task reclaim has left in the files."),
        ],
        query:
            "SELECT '{}'::text[], ARRAY[pg_database_size(current_database()), coalesce(sum(total_bytes_given_back), 0),
                                           sum(bytes_remaining)]::bigint[]
                FROM synapse_prune.last_runs",
    },
    Part {
        name: "positions",
        labels: &["stream", "writer"],
        metrics: &[("stream_position", "The writer's position, as the task positions last saw it.")],
        query: "SELECT ARRAY[stream, writer], ARRAY[position] FROM synapse_prune.stream_writers ORDER BY 1",
    },
    Part {
        name: "holds",
        labels: &["stream"],
        metrics: &[("stream_holds", "Holds on the stream that have not expired.")],
        query: "SELECT ARRAY[stream], ARRAY[count(*)] FROM synapse_prune.stream_holds
                WHERE expires_at > clock_timestamp() GROUP BY stream ORDER BY 1",
    },
    Part {
        name: "consumers",
        labels: &["consumer", "stream"],
        metrics: &[("consumer_behind_ids", "How many of the stream's ids one of Synapse's readers is behind.")],
        query: "SELECT ARRAY[consumer, stream], ARRAY[max(behind)] FROM synapse_prune.stream_consumers()
                GROUP BY consumer, stream ORDER BY 1",
    },
    Part {
        name: "tables",
        labels: &["table"],
        metrics: &[("table_bytes", "The size of a state, stream or other large table on disk, with its indexes.")],
        query: "SELECT ARRAY[table_name], ARRAY[bytes] FROM synapse_prune.stream_tables()
                UNION ALL
                SELECT ARRAY[relname::text COLLATE \"default\"], ARRAY[pg_total_relation_size(oid)] FROM pg_class
                WHERE oid = ANY ($2) AND relname NOT IN (SELECT table_name FROM synapse_prune.stream_tables())
                ORDER BY 1",
    },
    Part {
        name: "rooms",
        labels: &["room"],
        metrics: &[("room_bytes", "A large room's share of the tables, as last recorded.")],
        query: "SELECT ARRAY[subject], ARRAY[bytes] FROM synapse_prune.sizes
                WHERE kind = 'room' AND day = (SELECT max(day) FROM synapse_prune.sizes) ORDER BY 1",
    },
];

#[pg_extern(sql = false)]
fn prune_metrics() -> String {
    let mut text = String::new();
    for Family { name, kind, help, samples } in collect() {
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for (labels, value) in samples {
            let labels: Vec<_> = labels.iter().map(|(name, value)| label(name, value)).collect();
            text += &format!("{name}{{{}}} {value}\n", labels.join(","));
        }
    }
    text
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn metric_samples() -> TableIterator<
    'static,
    (
        name!(name, String),
        name!(type, &'static str),
        name!(help, &'static str),
        name!(labels, JsonB),
        name!(value, f64),
    ),
> {
    TableIterator::new(collect().into_iter().flat_map(|Family { name, kind, help, samples }| {
        let row = move |(labels, value): Sample| {
            (name.clone(), kind, help, JsonB(labels.into_iter().collect()), value as f64)
        };
        samples.into_iter().map(row)
    }))
}

fn collect() -> Vec<Family> {
    let sql = Sql::as_extension_owner();
    let mut page = Page { database: sql.one("SELECT current_database()::text", &[]), families: Vec::new() };
    page.add(("info", "The library's version."), &["version"], [([env!("CARGO_PKG_VERSION")], 1)]);
    page.add_time(("collected_timestamp_seconds", "When these metrics were read."), Some(Timestamp::now()));
    add_worker(&mut page);
    add_disk(&mut page);

    let statuses: Vec<_> = Status::ALL.iter().map(|status| status.name().to_owned()).collect();
    let tables = Synapse::locate().map(|synapse| watched_tables(&synapse)).unwrap_or_default();
    let trend = transaction::catching(Trend::read).ok();
    add_growth(&mut page, trend.as_ref());
    let mut parts_read = vec![(["growth"], i64::from(trend.is_some()))];
    for part in PARTS {
        let rows = transaction::catching(|| sql.planned_freely().rows(part.query, &[&statuses, &tables]));
        parts_read.push(([part.name], i64::from(rows.is_ok())));
        let rows: Vec<(Vec<String>, Vec<Option<i64>>)> = rows.unwrap_or_default();
        for (column, &metric) in part.metrics.iter().enumerate() {
            page.add(metric, part.labels, rows.iter().filter_map(|(labels, values)| Some((labels, values[column]?))));
        }
    }
    page.add(("part_up", "0 if this part of the metrics could not be read."), &["part"], parts_read);
    page.families
}

/// The state tables, and the largest by the planner's statistics, which need no lock.
fn watched_tables(synapse: &Synapse) -> Vec<Oid> {
    let all: Vec<_> = synapse.all_tables().into_iter().map(|(table, _)| table).collect();
    let largest = Sql::as_extension_owner().planned_freely().rows(
        "SELECT t.oid FROM pg_class t LEFT JOIN pg_class toast ON toast.oid = t.reltoastrelid
         WHERE t.oid = ANY ($1) ORDER BY t.relpages::bigint + coalesce(toast.relpages, 0) DESC, 1 LIMIT $2",
        &[&all, &LARGEST_TABLES],
    );
    [synapse.state_table_oids(), largest].concat()
}

fn add_worker(page: &mut Page) {
    let worker = state::current();
    let current = match worker.problem {
        None => "running",
        Some(_) if server::is_standby() => "standby",
        Some(_) if shared_status::attach_if_in_use().is_none() || !settings::ENABLED.get() => "off",
        Some(_) => "stuck",
    };
    let states = ["running", "standby", "off", "stuck"].map(|state| ([state], i64::from(state == current)));
    page.add(("worker_state", "1 for the state that the background worker is in."), &["state"], states);
    page.add_time(("worker_last_round_timestamp_seconds", "When the worker last ended a round."), worker.last_round);
}

fn add_disk(page: &mut Page) {
    let free = [("data", disk::free_for_data()), ("wal", disk::free_for_wal())];
    let free = free.into_iter().filter_map(|(place, bytes)| Some(([place], bytes?)));
    page.add(("disk_free_bytes", "Free space on the file system of the data or of the WAL."), &["place"], free);
    page.add_one(("wal_bytes", "The size of pg_wal."), Some(disk::wal_bytes()));
}

fn add_growth(page: &mut Page, trend: Option<&Trend>) {
    let database = ("database_daily_growth_bytes", "What a day adds to the database, before any is given back.");
    page.add_one(database, trend.and_then(Trend::of_database));
    let tables = trend.into_iter().flat_map(|trend| trend.of_kind(TABLE)).map(|(table, rate)| ([table], rate));
    page.add(("table_daily_growth_bytes", "What a day adds to a large table."), &["table"], tables);
    let full = ("disk_full_timestamp_seconds", "When the disk will be full, if that can be told.");
    page.add_time(full, trend.and_then(Trend::disk_full_at));
}

/// The names and values of the labels, and the value.
type Sample = (Vec<(&'static str, String)>, i64);

struct Family {
    name: String,
    kind: &'static str,
    help: &'static str,
    samples: Vec<Sample>,
}

struct Page {
    database: String,
    families: Vec<Family>,
}

impl Page {
    fn add<V: IntoIterator<Item: AsRef<str>>>(
        &mut self,
        (name, help): Metric,
        labels: &[&'static str],
        samples: impl IntoIterator<Item = (V, i64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let sample = |(values, number): (V, i64)| {
            let own = labels.iter().zip(values).map(|(name, value)| (*name, value.as_ref().to_owned()));
            ([("database", self.database.clone())].into_iter().chain(own).collect(), number)
        };
        let samples = samples.into_iter().map(sample).collect();
        self.families.push(Family { name: format!("synapse_prune_{name}"), kind, help, samples });
    }

    fn add_one(&mut self, metric: Metric, value: Option<i64>) {
        self.add(metric, &[], value.map(|value| (None::<&str>, value)));
    }

    fn add_time(&mut self, metric: Metric, moment: Option<Timestamp>) {
        self.add_one(metric, moment.map(|moment| moment.unix_ms() / 1000));
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
