//! Runs VACUUM and REINDEX, which need a process of their own.
