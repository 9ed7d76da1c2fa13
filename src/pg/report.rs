//! Messages to the client and the log.

use pgrx::pg_sys::panic::ErrorReport;
pub use pgrx::{PgLogLevel as Level, PgSqlErrorCode as Code};

use super::transaction::Caught;

/// Raises an ERROR that names the cause and the remedy.
pub fn fail(code: Code, message: impl Into<String>, hint: impl Into<String>) -> ! {
    Caught { code, message: message.into(), detail: None, hint: Some(hint.into()) }.raise()
}

/// Raises an ERROR for an argument that cannot be used.
pub fn bad_argument(message: impl Into<String>, hint: impl Into<String>) -> ! {
    fail(Code::ERRCODE_INVALID_PARAMETER_VALUE, message, hint)
}

/// Unwraps an argument that may not be NULL.
pub fn required<T>(name: &str, value: Option<T>, hint: &str) -> T {
    value.unwrap_or_else(|| fail(Code::ERRCODE_NULL_VALUE_NOT_ALLOWED, format!("{name} must not be NULL"), hint))
}

pub fn warn(message: impl Into<String>, hint: impl Into<String>) {
    let (report, hint) = (ErrorReport::new(Code::ERRCODE_WARNING, message.into(), "synapse_prune"), hint.into());
    if hint.is_empty() { report } else { report.set_hint(hint) }.report(Level::WARNING);
}

pub fn notice(message: impl Into<String>) {
    ErrorReport::new(Code::ERRCODE_SUCCESSFUL_COMPLETION, message.into(), "synapse_prune").report(Level::NOTICE);
}

pub fn log(message: &str) {
    ErrorReport::new(Code::ERRCODE_SUCCESSFUL_COMPLETION, format!("synapse_prune: {message}"), "synapse_prune")
        .report(Level::LOG);
}
