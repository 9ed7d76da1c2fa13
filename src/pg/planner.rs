//! Our statements are written for the planner as it is shipped, whatever the user has set.

use std::ffi::CStr;

use pgrx::pg_sys;

/// Defines [`departures`]. It reads the variables, since asking for each by name would cost more than a statement.
macro_rules! defaults {
    ($($name:literal = $text:literal, $variable:ident == $value:expr;)*) => {
        /// The settings that must change, with their new values.
        pub fn departures() -> Vec<(&'static CStr, &'static CStr)> {
            let mut settings = Vec::new();
            $(
                // SAFETY: a plain variable.
                if unsafe { pg_sys::$variable } != $value {
                    settings.push(($name, $text));
                }
            )*
            settings
        }
    };
}

defaults! {
    c"enable_seqscan" = c"on", enable_seqscan == true;
    c"enable_bitmapscan" = c"on", enable_bitmapscan == true;
    c"enable_hashjoin" = c"on", enable_hashjoin == true;
    c"enable_mergejoin" = c"on", enable_mergejoin == true;
    c"enable_indexscan" = c"on", enable_indexscan == true;
    c"enable_indexonlyscan" = c"on", enable_indexonlyscan == true;
    c"enable_tidscan" = c"on", enable_tidscan == true;
    c"enable_nestloop" = c"on", enable_nestloop == true;
    c"enable_sort" = c"on", enable_sort == true;
    c"enable_incremental_sort" = c"on", enable_incremental_sort == true;
    c"enable_hashagg" = c"on", enable_hashagg == true;
    c"enable_material" = c"on", enable_material == true;
    c"enable_memoize" = c"on", enable_memoize == true;
    c"join_collapse_limit" = c"8", join_collapse_limit == 8;
    c"from_collapse_limit" = c"8", from_collapse_limit == 8;
    c"geqo_threshold" = c"12", geqo_threshold == 12;
    c"seq_page_cost" = c"1", seq_page_cost == 1.0;
    c"random_page_cost" = c"4", random_page_cost == 4.0;
    c"cpu_tuple_cost" = c"0.01", cpu_tuple_cost == 0.01;
    c"cpu_index_tuple_cost" = c"0.005", cpu_index_tuple_cost == 0.005;
    c"cpu_operator_cost" = c"0.0025", cpu_operator_cost == 0.0025;
    c"effective_cache_size" = c"4GB", effective_cache_size == 524_288;
    c"plan_cache_mode" = c"auto", plan_cache_mode == pg_sys::PlanCacheMode::PLAN_CACHE_MODE_AUTO as i32;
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
