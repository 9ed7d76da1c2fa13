//! What several tasks use.

pub mod block_pass;
pub mod bookmark;
pub mod give_way;
pub mod holds;
pub mod purging;
