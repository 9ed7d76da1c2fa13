//! The `synapse_prune.*` settings. All take effect on reload.

mod hours;
pub mod rejected;
mod task_list;
mod time;

use std::sync::OnceLock;
use std::time::Duration;

pub use hours::WorkHours;
pub use task_list::TaskList;
use time::{NoUnit, Time};

use crate::pg::guc::{self, Number, Switch, Syntax, Text, Unit};
use crate::pg::{DAY, hooks};
use crate::words;

/// The limit for a string setting.
const MAX_BYTES: usize = 32 << 10;

const ZERO: Duration = Duration::ZERO;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const WEEK: Duration = DAY.saturating_mul(7);
const YEAR: Duration = DAY.saturating_mul(365);
const DECADE: Duration = YEAR.saturating_mul(10);
const CENTURY: Duration = YEAR.saturating_mul(100);

pub static ENABLED: Switch = Switch::new(c"synapse_prune.enabled", c"Pauses the background worker when off.", true);
pub static COMPRESS_BACKFILL: Switch = Switch::new(
    c"synapse_prune.compress_backfill",
    c"Lets the task compress add state groups of its own, with negative ids, to store backfilled history once.",
    false,
);

/// Declares numeric settings, and lists them for [`register`].
macro_rules! numbers {
    ($($setting:ident: $name:literal, $unit:ident, $default:expr, $limits:expr, $about:literal;)*) => {
        $(pub static $setting: Number = Number::new($name, $about, Unit::$unit, $default, $limits);)*
        static NUMBERS: &[&Number] = &[$(&$setting),*];
    };
}

/// The same for lengths of time.
macro_rules! times {
    ($($setting:ident: $name:literal, $no_unit:ident, $default:literal, $limits:expr, $about:literal;)*) => {
        $(pub static $setting: Time =
            Time { text: Text::new($name, $about), no_unit: NoUnit::$no_unit, limits: $limits };)*
        static TIMES: &[&Time] = &[$(&$setting),*];

        fn define_times() {$({
            // The server does not tell a check hook which setting it is called for.
            struct ThisSetting;
            impl Syntax for ThisSetting {
                fn check(text: &str) -> Result<(), String> {
                    $setting.parse(text).map(drop)
                }

                fn canonical(text: &str) -> Option<String> {
                    $setting.parse(text).ok().map(time::canonical)
                }
            }
            $setting.text.define_checked::<ThisSetting>($default);
        })*}
    };
}

times! {
    INTERVAL: c"synapse_prune.interval", Seconds, "10min", (SECOND, WEEK),
        c"Time between the worker's rounds.";
    STREAM_RETENTION: c"synapse_prune.stream_retention", Refused, "7d", (ZERO, DECADE),
        c"Age below which a stream row always stays.";
    STATE_GRACE: c"synapse_prune.state_grace", Seconds, "1h", (ZERO, YEAR),
        c"Time from marking a state group to removing it.";
    QUARANTINE: c"synapse_prune.quarantine", Refused, "7d", (ZERO, DECADE),
        c"How long removed state groups can be brought back; 0 keeps none.";
    ABANDONED_ROOM_AGE: c"synapse_prune.abandoned_room_age", Refused, "30d", (ZERO, CENTURY),
        c"The task abandoned_rooms purges, for good, a room that every local user left this long ago.";
    REMOTE_HISTORY_AGE: c"synapse_prune.remote_history_age", Refused, "180d", (ZERO, CENTURY),
        c"The task remote_history purges, with no undo, other servers' messages that were received this long ago.";
    BATCH_TIME: c"synapse_prune.batch_time", Milliseconds, "100ms", (MILLISECOND, MINUTE),
        c"The time that one transaction aims for.";
    PUBLICATION_LINGER: c"synapse_prune.publication_linger", Seconds, "1min", (ZERO, DECADE),
        c"How long an unused table stays in a managed publication.";
}

numbers! {
    DUTY_CYCLE: c"synapse_prune.duty_cycle", None, 25, (1, 100),
        c"Percent of the time that the worker may be busy.";
    MAX_REPLICA_LAG: c"synapse_prune.max_replica_lag", Kilobytes, 1 << 20, (0, i32::MAX),
        c"The worker rests while a streaming standby is further behind; 0 sets no limit.";
    MIN_FREE_SPACE: c"synapse_prune.min_free_space", Megabytes, -1, (-1, i32::MAX),
        c"Work that needs room waits while the data or WAL file system has less; -1 follows the size of the disk.";
    MAX_HOPS: c"synapse_prune.max_hops", None, 99, (1, 99),
        c"The longest chain of deltas that the task compress may build.";
    RECLAIM_MIN_PERCENT: c"synapse_prune.reclaim_min_percent", None, 10, (1, 100),
        c"The task reclaim acts when a table or index would shrink by this share, and by reclaim_min_size.";
    RECLAIM_MIN_SIZE: c"synapse_prune.reclaim_min_size", Kilobytes, 1 << 10, (8, i32::MAX),
        c"The task reclaim acts when a table or index would shrink by this much, and by reclaim_min_percent.";
}

static TASKS: Text =
    Text::new(c"synapse_prune.tasks", c"The tasks that run when none is named: names, default, +name and -name.");
static DATABASES: Text =
    Text::new(c"synapse_prune.databases", c"Where the worker runs; empty means every database that has the extension.")
        .cluster_wide();
static WORK_HOURS: Text =
    Text::new(c"synapse_prune.work_hours", c"Times of day for heavy work, as 01:00-05:00; empty means always.");
static RECLAIM_TABLES: Text =
    Text::new(c"synapse_prune.reclaim_tables", c"The tables that the task reclaim shrinks: *, names and -names.");
static EXEMPT_ROOMS: Text =
    Text::new(c"synapse_prune.exempt_rooms", c"Rooms that no task purges or cuts, with commas between.");
pub static SCHEMA: Text =
    Text::new(c"synapse_prune.schema", c"The schema of Synapse's tables; needed only when several have them.");

static MAIN_SERVER: Text = Text::new(
    c"synapse_prune.main_server",
    c"The foreign server of dblink_fdw that has Synapse's main store, if this database has only the state.",
);

/// All tasks, and those that are on by default.
static KNOWN_TASKS: OnceLock<(Vec<&'static str>, TaskList)> = OnceLock::new();

/// `tasks` gives each task's name, and whether it is on by default.
pub fn register(tasks: Vec<(&'static str, bool)>) {
    let on_by_default = TaskList::unnamed(tasks.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| *name));
    KNOWN_TASKS.get_or_init(|| (tasks.iter().map(|(name, _)| *name).collect(), on_by_default));
    let texts = [&TASKS, &RECLAIM_TABLES, &WORK_HOURS, &EXEMPT_ROOMS, &SCHEMA, &MAIN_SERVER].map(|text| text.name);
    let times = TIMES.iter().map(|time| time.text.name);
    let early = rejected::early_values(NUMBERS.iter().map(|number| number.name).chain(times).chain(texts));
    ENABLED.define();
    COMPRESS_BACKFILL.define();
    NUMBERS.iter().for_each(|number| number.define());
    define_times();
    TASKS.define_checked::<TaskList>("default");
    RECLAIM_TABLES.define_checked::<AnyText>("*");
    WORK_HOURS.define_checked::<WorkHours>("");
    for text in [&DATABASES, &EXEMPT_ROOMS, &SCHEMA, &MAIN_SERVER] {
        text.define_checked::<AnyText>("");
    }
    hooks::register();
    guc::reserve_prefix();
    rejected::note_dropped(early);
}

fn known_tasks() -> &'static (Vec<&'static str>, TaskList) {
    KNOWN_TASKS.get().expect("listed before the setting is defined")
}

fn task_setting(text: &str) -> Result<TaskList, &str> {
    let (all, default) = known_tasks();
    TaskList::parse(items(text), default, all)
}

pub fn tasks() -> TaskList {
    task_setting(&TASKS.get()).expect("checked when it was set")
}

/// Reads the argument `tasks` of a call, where `default` stands for the setting. The error is the item at fault.
pub fn tasks_of_call(items: Vec<&str>) -> Result<TaskList, &str> {
    TaskList::parse(items, &tasks(), &known_tasks().0)
}

pub fn task_is_on(name: &str) -> bool {
    tasks().contains(name)
}

/// Runs `work` with the boolean setting `name` switched on.
pub fn with_on<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let name = std::ffi::CString::new(format!("synapse_prune.{name}")).expect("a name holds no NUL");
    guc::with_settings([(name.as_c_str(), c"on")], work)
}

pub fn worker_runs_in(database: &str) -> bool {
    let list = DATABASES.get();
    items(&list).next().is_none() || items(&list).any(|item| item == database)
}

pub fn work_hours() -> WorkHours {
    WORK_HOURS.get().parse().expect("checked when it was set")
}

pub fn reclaim_tables() -> Vec<String> {
    items(&RECLAIM_TABLES.get()).map(|item| item.trim().to_lowercase()).collect()
}

pub fn exempt_rooms() -> Vec<String> {
    items(&EXEMPT_ROOMS.get()).map(|item| item.trim().to_owned()).collect()
}

/// Empty if all of Synapse's tables are in one database.
pub fn main_server() -> String {
    MAIN_SERVER.get().trim().trim_matches(['"', '\'']).to_owned()
}

pub fn how_to_switch_on(task: &str) -> String {
    format!("To switch it on, add +{task} to synapse_prune.tasks.")
}

pub fn known_tasks_hint() -> String {
    format!("The tasks are: {}.", known_tasks().0.join(", "))
}

/// The items of a list as people type it.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(|item| item.trim().trim_matches(['"', '\''])).filter(|item| !item.is_empty())
}

struct AnyText;

impl Syntax for AnyText {
    fn check(text: &str) -> Result<(), String> {
        if text.len() > MAX_BYTES {
            return Err(format!("Give at most {}.", words::bytes(MAX_BYTES as i64)));
        }
        Ok(())
    }
}

impl Syntax for TaskList {
    fn check(text: &str) -> Result<(), String> {
        AnyText::check(text)?;
        let hint = |item| format!("\"{item}\" is no task. Put commas between names. {}", known_tasks_hint());
        task_setting(text).map(drop).map_err(hint)
    }
}

impl Syntax for WorkHours {
    fn check(text: &str) -> Result<(), String> {
        AnyText::check(text)?;
        text.parse::<Self>().map(drop)
    }
}
