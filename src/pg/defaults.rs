//! Our statements are written for the server's default settings, whatever the user has set.
//!
//! Of the settings that a session can have, these are the ones that change how a statement is read, planned or answered.
//! `search_path`, `row_security` and the timeouts are in the frame itself. `TimeZone` stays, since messages and
//! `work_hours` are meant to follow it, and so does `session_replication_role`: which triggers fire is the
//! administrator's choice.

use std::ffi::{CStr, c_int};

use pgrx::pg_sys;

type Settings = Vec<(&'static CStr, &'static CStr)>;

// Not in the bindings of every version.
unsafe extern "C" {
    static mut bytea_output: c_int;
    static mut ignore_checksum_failure: bool;
}
const BYTEA_OUTPUT_HEX: c_int = 1;

/// Defines a function that gives the settings that must change, with their new values. It reads the variables, since
/// asking for each by name would cost more than a statement.
macro_rules! overrides {
    ($(#[$about:meta])* $function:ident: $($(#[$only:meta])? $name:literal = $text:literal, $variable:path => $value:expr;)*) => {
        $(#[$about])*
        pub fn $function() -> Settings {
            let mut settings = Vec::new();
            $(
                $(#[$only])?
                // SAFETY: a plain variable.
                if unsafe { $variable } != $value {
                    settings.push(($name, $text));
                }
            )*
            settings
        }
    };
}

overrides! {
    /// How a statement is read, and how values become text.
    of_syntax:
    #[cfg(not(feature = "pg19"))]
    c"standard_conforming_strings" = c"on", pg_sys::standard_conforming_strings => true;
    c"array_nulls" = c"on", pg_sys::Array_nulls => true;
    c"transform_null_equals" = c"off", pg_sys::Transform_null_equals => false;
    c"quote_all_identifiers" = c"off", pg_sys::quote_all_identifiers => false;
    c"DateStyle" = c"ISO", pg_sys::DateStyle => pg_sys::USE_ISO_DATES as c_int;
    c"IntervalStyle" = c"postgres", pg_sys::IntervalStyle => pg_sys::INTSTYLE_POSTGRES as c_int;
    c"extra_float_digits" = c"1", pg_sys::extra_float_digits => 1;
    c"bytea_output" = c"hex", bytea_output => BYTEA_OUTPUT_HEX;
}

overrides! {
    /// These would hide rows. A damaged page must be an error, or the groups that it refers to would look unused.
    of_storage:
    c"zero_damaged_pages" = c"off", pg_sys::zero_damaged_pages => false;
    c"ignore_checksum_failure" = c"off", ignore_checksum_failure => false;
    c"gin_fuzzy_search_limit" = c"0", pg_sys::GinFuzzySearchLimit => 0;
}

overrides! {
    /// An error that we catch must not end the session.
    of_errors:
    c"exit_on_error" = c"off", pg_sys::ExitOnAnyError => false;
}

overrides! {
    of_planner:
    c"enable_seqscan" = c"on", pg_sys::enable_seqscan => true;
    c"enable_bitmapscan" = c"on", pg_sys::enable_bitmapscan => true;
    c"enable_hashjoin" = c"on", pg_sys::enable_hashjoin => true;
    c"enable_mergejoin" = c"on", pg_sys::enable_mergejoin => true;
    c"enable_indexscan" = c"on", pg_sys::enable_indexscan => true;
    c"enable_indexonlyscan" = c"on", pg_sys::enable_indexonlyscan => true;
    c"enable_tidscan" = c"on", pg_sys::enable_tidscan => true;
    c"enable_nestloop" = c"on", pg_sys::enable_nestloop => true;
    c"enable_sort" = c"on", pg_sys::enable_sort => true;
    c"enable_incremental_sort" = c"on", pg_sys::enable_incremental_sort => true;
    c"enable_hashagg" = c"on", pg_sys::enable_hashagg => true;
    c"enable_material" = c"on", pg_sys::enable_material => true;
    c"enable_memoize" = c"on", pg_sys::enable_memoize => true;
    c"join_collapse_limit" = c"8", pg_sys::join_collapse_limit => 8;
    c"from_collapse_limit" = c"8", pg_sys::from_collapse_limit => 8;
    c"geqo_threshold" = c"12", pg_sys::geqo_threshold => 12;
    c"seq_page_cost" = c"1", pg_sys::seq_page_cost => 1.0;
    c"random_page_cost" = c"4", pg_sys::random_page_cost => 4.0;
    c"cpu_tuple_cost" = c"0.01", pg_sys::cpu_tuple_cost => 0.01;
    c"cpu_index_tuple_cost" = c"0.005", pg_sys::cpu_index_tuple_cost => 0.005;
    c"cpu_operator_cost" = c"0.0025", pg_sys::cpu_operator_cost => 0.0025;
    c"effective_cache_size" = c"4GB", pg_sys::effective_cache_size => 524_288;
    c"plan_cache_mode" = c"auto", pg_sys::plan_cache_mode => pg_sys::PlanCacheMode::PLAN_CACHE_MODE_AUTO as i32;
}

/// Synapse's statistics are often stale or skewed, and one sequential scan would take hours.
///
/// These do not keep `min()` or `max()` from reading a whole index that the planner takes for empty. On a large
/// table, write `ORDER BY ... LIMIT 1`.
pub const INDEXES_ONLY: [(&CStr, &CStr); 5] = [
    (c"enable_seqscan", c"off"),
    (c"enable_bitmapscan", c"off"),
    (c"enable_hashjoin", c"off"),
    (c"enable_mergejoin", c"off"),
    (c"plan_cache_mode", c"force_generic_plan"),
];
