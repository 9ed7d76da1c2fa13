//! `prune_metrics()`.
