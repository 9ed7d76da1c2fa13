//! Every reason that a user can be given, with its sentences. `docs/refusals.md` explains each.
//!
//! A name here is public, as the column `reason`: never change one.

/// Each entry is a status, a code with the values that its sentences name, the cause, and the remedy.
macro_rules! reasons {
    ($($status:ident $code:ident($($value:ident),*) $cause:literal, $remedy:literal;)*) => {$(
        pub fn $code($($value: impl std::fmt::Display),*) -> crate::outcome::Outcome {
            crate::outcome::Outcome {
                status: crate::outcome::Status::$status,
                reason: stringify!($code),
                item: None,
                cause: format!($cause),
                remedy: format!($remedy),
                error: None,
                until: None,
            }
        }
    )*};
}

mod general;
mod publications;
mod reclaim;
mod rooms;
mod state;
mod streams;

pub use general::*;
pub use publications::*;
pub use reclaim::*;
pub use rooms::*;
pub use state::*;
pub use streams::*;
