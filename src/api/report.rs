//! `prune_report()` and `prune_rooms()`.
