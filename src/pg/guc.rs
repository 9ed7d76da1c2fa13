//! The kinds of setting that we define, and brief changes to the server's own.
//!
//! A superuser can SET each of ours, or give it with ALTER DATABASE, unless it is cluster-wide.

use std::ffi::{CStr, CString, c_char, c_void};

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_guard, pg_sys};

pub struct Switch {
    pub name: &'static CStr,
    about: &'static CStr,
    value: GucSetting<bool>,
}

impl Switch {
    pub const fn new(name: &'static CStr, about: &'static CStr, default: bool) -> Self {
        Self { name, about, value: GucSetting::<bool>::new(default) }
    }

    pub fn define(&'static self) {
        GucRegistry::define_bool_guc(self.name, self.about, c"", &self.value, GucContext::Suset, GucFlags::empty());
    }

    pub fn get(&self) -> bool {
        self.value.get()
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    None = 1,
    Kilobytes = 1 << 10,
    Megabytes = 1 << 20,
}

pub struct Number {
    pub name: &'static CStr,
    about: &'static CStr,
    unit: Unit,
    limits: (i32, i32),
    value: GucSetting<i32>,
}

impl Number {
    pub const fn new(name: &'static CStr, about: &'static CStr, unit: Unit, default: i32, limits: (i32, i32)) -> Self {
        Self { name, about, unit, limits, value: GucSetting::<i32>::new(default) }
    }

    pub fn define(&'static self) {
        let flags = match self.unit {
            Unit::None => GucFlags::empty(),
            Unit::Kilobytes => GucFlags::UNIT_KB,
            Unit::Megabytes => GucFlags::UNIT_MB,
        };
        let (min, max) = self.limits;
        GucRegistry::define_int_guc(self.name, self.about, c"", &self.value, min, max, GucContext::Suset, flags);
    }

    /// In bytes for a size.
    pub fn get(&self) -> i64 {
        i64::from(self.value.get()) * self.unit as i64
    }
}

/// The syntax of a text setting.
pub trait Syntax {
    /// The error says what is wrong and gives the accepted form.
    fn check(text: &str) -> Result<(), String>;

    /// What the server keeps and shows in place of a text that has passed the check.
    fn canonical(_text: &str) -> Option<String> {
        None
    }
}

pub struct Text {
    pub name: &'static CStr,
    about: &'static CStr,
    context: pg_sys::GucContext::Type,
    value: GucSetting<Option<CString>>,
}

impl Text {
    pub const fn new(name: &'static CStr, about: &'static CStr) -> Self {
        Self { name, about, context: pg_sys::GucContext::PGC_SUSET, value: GucSetting::<Option<CString>>::new(None) }
    }

    pub const fn cluster_wide(self) -> Self {
        Self { context: pg_sys::GucContext::PGC_SIGHUP, ..self }
    }

    #[cfg(feature = "test_hooks")]
    pub fn define(&'static self, default: &str) {
        self.define_with(default, None);
    }

    /// A value that fails the check is refused, and on reload the old one stays.
    pub fn define_checked<S: Syntax>(&'static self, default: &str) {
        self.define_with(default, Some(check_hook::<S>));
    }

    fn define_with(&'static self, default: &str, check: pg_sys::GucStringCheckHook) {
        let default = CString::new(default).expect("a default holds no NUL");
        // SAFETY: the server keeps these pointers, and all are static or leaked.
        unsafe {
            pg_sys::DefineCustomStringVariable(
                self.name.as_ptr(),
                self.about.as_ptr(),
                std::ptr::null(),
                self.value.as_ptr(),
                default.into_raw(),
                self.context,
                0,
                check,
                None,
                None,
            );
        }
    }

    pub fn get(&self) -> String {
        self.value.get().map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn check_hook<S: Syntax>(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: the server passes a string, never NULL as no default is, and reads the hint from its own memory.
    unsafe {
        let text = CStr::from_ptr(*value).to_string_lossy().into_owned();
        let Err(problem) = S::check(&text) else {
            return S::canonical(&text).is_none_or(|canonical| replace(&mut *value, canonical));
        };
        let problem = CString::new(problem).unwrap_or_default();
        pg_sys::GUC_check_errhint_string = pg_sys::pstrdup(problem.as_ptr());
        false
    }
}

/// Returns false if memory has run out.
///
/// # Safety
/// `value` must be the string that the server has given to a check hook.
unsafe fn replace(value: &mut *mut c_char, text: String) -> bool {
    let text = CString::new(text).expect("a setting holds no NUL");
    // SAFETY: a hook may exchange the string for another from the same allocator.
    unsafe {
        #[cfg(any(feature = "pg14", feature = "pg15"))]
        let (copy, free) = (libc::strdup(text.as_ptr()), libc::free);
        #[cfg(not(any(feature = "pg14", feature = "pg15")))]
        let (copy, free) = (pg_sys::guc_strdup(pg_sys::LOG as i32, text.as_ptr()), pg_sys::guc_free);
        if !copy.is_null() {
            free(std::mem::replace(value, copy).cast());
        }
        !copy.is_null()
    }
}

/// Makes a misspelt setting an error. Call it after the last definition.
pub fn reserve_prefix() {
    // SAFETY: the name is copied.
    unsafe {
        #[cfg(feature = "pg14")]
        pg_sys::EmitWarningsOnPlaceholders(c"synapse_prune".as_ptr());
        #[cfg(not(feature = "pg14"))]
        pg_sys::MarkGUCPrefixReserved(c"synapse_prune".as_ptr());
    }
}

/// Runs `work` with these values. Afterwards, all that it has SET itself is undone too.
pub fn with_settings<'a, T>(settings: impl IntoIterator<Item = (&'a CStr, &'a CStr)>, work: impl FnOnce() -> T) -> T {
    assert!(super::server::in_transaction(), "no transaction is open");
    // SAFETY: the level is closed below or, if `work` raises an error, by the abort of the (sub)transaction.
    let level = unsafe { pg_sys::NewGUCNestLevel() };
    set_for_nest_level(settings);
    let result = work();
    // SAFETY: the level that was opened above.
    unsafe { pg_sys::AtEOXact_GUC(false, level) };
    result
}

/// Until the innermost [`with_settings`] or (sub)transaction ends.
pub(super) fn set_for_nest_level<'a>(settings: impl IntoIterator<Item = (&'a CStr, &'a CStr)>) {
    settings.into_iter().for_each(|(name, value)| set(name, value, pg_sys::GucAction::GUC_ACTION_SAVE));
}

/// The value as SHOW would give it. That of a setting which is not defined yet is as it was typed.
pub fn text_of(name: &CStr) -> Option<CString> {
    // SAFETY: the result is NULL or a string, which is copied before any other call can overwrite it.
    unsafe { pg_sys::GetConfigOption(name.as_ptr(), true, false).as_ref().map(|text| CStr::from_ptr(text).to_owned()) }
}

/// One of the server's integer settings, in the unit that `pg_settings` shows.
pub(super) fn integer(name: &CStr) -> i64 {
    text_of(name).and_then(|text| text.to_str().ok()?.parse().ok()).expect("the setting is an integer")
}

/// Whether the configuration file could give the setting this value.
pub fn accepts(name: &CStr, value: &CStr) -> bool {
    test(name, value, pg_sys::DEBUG5 as i32)
}

/// Raises the server's own error for a value that it does not accept.
pub fn check(name: &CStr, value: &CStr) {
    test(name, value, pgrx::PgLogLevel::ERROR as i32);
}

fn test(name: &CStr, value: &CStr, level: i32) -> bool {
    let (context, source) = (pg_sys::GucContext::PGC_SIGHUP, pg_sys::GucSource::PGC_S_TEST);
    let action = pg_sys::GucAction::GUC_ACTION_SET;
    // SAFETY: both strings are only read, and nothing is changed.
    unsafe {
        pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, false, level, false) != 0
    }
}

/// As SET LOCAL.
pub(super) fn set_local(name: &CStr, value: &CStr) {
    set(name, value, pg_sys::GucAction::GUC_ACTION_LOCAL);
}

fn set(name: &CStr, value: &CStr, action: pg_sys::GucAction::Type) {
    let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_SESSION);
    // SAFETY: both strings are copied.
    unsafe { pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, true, 0, false) };
}
