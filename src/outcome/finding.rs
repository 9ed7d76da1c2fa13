//! One row of `prune_check()`.

use crate::outcome::Outcome;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
    Ok,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Ok => "ok",
        }
    }
}

pub struct Finding {
    pub name: &'static str,
    pub severity: Severity,
    pub detail: String,
    pub hint: Option<String>,
}

impl Finding {
    pub fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, severity: Severity::Ok, detail: detail.into(), hint: None }
    }

    pub fn warning(name: &'static str, detail: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { name, severity: Severity::Warning, detail: detail.into(), hint: Some(hint.into()) }
    }

    pub fn error(name: &'static str, detail: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { severity: Severity::Error, ..Self::warning(name, detail, hint) }
    }

    pub fn refused(name: &'static str, refusal: Outcome) -> Self {
        Self::error(name, refusal.cause + ".", refusal.remedy)
    }
}
