//! The names of the tables that hold state groups, and of their columns.

pub const GROUPS: &str = "state_groups";
pub const ROWS: &str = "state_groups_state";
pub const EDGES: &str = "state_group_edges";
pub const MARKS: &str = "state_groups_pending_deletion";
pub const PERSISTING: &str = "state_groups_persisting";
pub const REFERENCES: &str = "event_to_state_groups";

pub const STATE_TABLES: [&str; 3] = [ROWS, GROUPS, EDGES];

pub const GROUP_COLUMNS: [&str; 3] = ["id", "room_id", "event_id"];
pub const ROW_COLUMNS: [&str; 5] = ["state_group", "room_id", "type", "state_key", "event_id"];
/// The columns of an edge, from child to parent and the other way.
pub const UPWARDS: [&str; 2] = ["state_group", "prev_state_group"];
pub const DOWNWARDS: [&str; 2] = ["prev_state_group", "state_group"];
