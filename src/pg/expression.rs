//! Parses and inspects row filters.
