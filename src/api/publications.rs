//! Shapes and managed publications.
