//! How large tables and rooms are, how much of them is dead, and how much of the disk is free.

pub mod parts;
pub mod room_sizes;
pub mod sizes;
pub mod space;
pub mod survey;
