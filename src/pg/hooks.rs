//! Lets tests disable a guard, or stop a batch midway. Without the feature `test_hooks`, these compile to nothing.

#[cfg(feature = "test_hooks")]
pub use active::{guard, pause, pause_in_statement, register};

/// Whether the safety check of this name is in force.
#[cfg(not(feature = "test_hooks"))]
pub const fn guard(_name: &str) -> bool {
    true
}

/// A place where a test can hold the backend.
#[cfg(not(feature = "test_hooks"))]
pub const fn pause(_name: &str) {}

/// The same where a `lock_timeout` is in force, which would end the pause.
#[cfg(not(feature = "test_hooks"))]
pub const fn pause_in_statement(_name: &str) {}

#[cfg(not(feature = "test_hooks"))]
pub const fn register() {}

#[cfg(feature = "test_hooks")]
mod active {
    use crate::pg::guc::{self, Text};
    use crate::pg::lock::{Lock, Until};

    static WITHOUT: Text = Text::new(c"synapse_prune.test_without", c"Guards that are taken out.");
    static PAUSE: Text = Text::new(c"synapse_prune.test_pause", c"Points that wait for advisory lock (7331, 1).");

    pub fn register() {
        WITHOUT.define("");
        PAUSE.define("");
    }

    fn lists(setting: &Text, name: &str) -> bool {
        setting.get().split(',').any(|listed| listed.trim() == name)
    }

    pub fn guard(name: &str) -> bool {
        !lists(&WITHOUT, name)
    }

    pub fn pause(name: &str) {
        if lists(&PAUSE, name) {
            let gate = Lock::shared_advisory(7331, 1);
            gate.acquire(Until::Released);
            gate.release();
        }
    }

    pub fn pause_in_statement(name: &str) {
        guc::with_settings([(c"lock_timeout", c"0")], || pause(name));
    }
}
