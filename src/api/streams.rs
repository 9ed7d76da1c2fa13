//! Positions, holds and gaps.
