//! Points in time, by the server's clock.

use std::ffi::{CStr, CString};
use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, UNIX_EPOCH};

use pgrx::{FromDatum, IntoDatum, pg_sys};
use serde::{Deserialize, Serialize};

pub const DAY: Duration = Duration::from_secs(86_400);
const UNIX_MS_AT_2000: i64 = 946_684_800_000;

/// A `timestamptz`: microseconds since 2000. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(i64);

impl Timestamp {
    pub fn now() -> Self {
        Self::from_unix_ms(0) + UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    /// When the client sent the statement that we are part of.
    pub fn statement_began() -> Self {
        // SAFETY: reads a variable.
        Self(unsafe { pg_sys::GetCurrentStatementStartTimestamp() })
    }

    pub(super) const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub(super) const fn micros(self) -> i64 {
        self.0
    }

    /// From Synapse's unit of time.
    pub const fn from_unix_ms(ms: i64) -> Self {
        Self(ms.saturating_sub(UNIX_MS_AT_2000).saturating_mul(1000))
    }

    pub const fn unix_ms(self) -> i64 {
        self.0.div_euclid(1000) + UNIX_MS_AT_2000
    }

    /// Zero when `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }

    pub fn whole_second(self) -> Self {
        Self(self.0 - self.0.rem_euclid(1_000_000))
    }

    /// Seconds since midnight, in the session's time zone.
    pub fn second_of_day(self) -> u32 {
        let seconds = self.unix_ms().div_euclid(1000);
        // SAFETY: the session always has a time zone. The result is a static buffer, or NULL when out of range.
        let local = unsafe { pg_sys::pg_localtime(&seconds, pg_sys::session_timezone).as_ref() };
        local.map_or(0, |time| (time.tm_hour * 3600 + time.tm_min * 60 + time.tm_sec).unsigned_abs())
    }

    /// As `2026-01-31`, in the session's time zone.
    pub fn date(self) -> String {
        self.to_string().split(' ').next().unwrap_or_default().to_owned()
    }

    /// For the result of a SQL function.
    pub fn into_timestamp(self) -> Option<pgrx::datum::TimestampWithTimeZone> {
        self.0.try_into().ok()
    }
}

impl From<pgrx::datum::TimestampWithTimeZone> for Timestamp {
    fn from(timestamp: pgrx::datum::TimestampWithTimeZone) -> Self {
        Self(timestamp.into())
    }
}

/// Reads what the type `interval` takes, unless it is negative or infinite. A month has 30 days, and a year 365.
///
/// These are the steps of `interval_in`, which would raise an error where the postmaster may be reading its settings.
pub fn parse_interval(text: &str) -> Option<Duration> {
    const FIELDS: usize = pg_sys::MAXDATEFIELDS as usize;
    let text = CString::new(text).ok()?;
    let (mut buffer, mut fields, mut types) = ([0; 256], [std::ptr::null_mut(); FIELDS], [0; FIELDS]);
    let (fields, types, mut count, mut kind) = (fields.as_mut_ptr(), types.as_mut_ptr(), 0, 0);
    #[cfg(feature = "pg14")]
    let (mut parts, mut fraction) = (pg_sys::pg_tm::default(), 0);
    #[cfg(not(feature = "pg14"))]
    let mut parts = pg_sys::pg_itm_in::default();
    macro_rules! decode {
        ($function:ident($($argument:expr),*)) => {{
            #[cfg(feature = "pg14")]
            let error = pg_sys::$function($($argument,)* &mut kind, &mut parts, &mut fraction);
            #[cfg(not(feature = "pg14"))]
            let error = pg_sys::$function($($argument,)* &mut kind, &mut parts);
            error
        }};
    }
    // SAFETY: the text is only read, and each buffer has the length that is passed.
    let error = unsafe {
        let (start, length) = (buffer.as_mut_ptr(), buffer.len());
        let mut error = pg_sys::ParseDateTime(text.as_ptr(), start, length, fields, types, FIELDS as i32, &mut count);
        if error == 0 {
            error = decode!(DecodeInterval(fields, types, count, pg_sys::INTERVAL_FULL_RANGE as i32));
        }
        if error == pg_sys::DTERR_BAD_FORMAT {
            error = decode!(DecodeISO8601Interval(text.as_ptr().cast_mut()));
        }
        error
    };
    if error != 0 || kind != pg_sys::DTK_DELTA as i32 {
        return None;
    }
    #[cfg(feature = "pg14")]
    let micros = (i64::from(parts.tm_hour) * 3600 + i64::from(parts.tm_min) * 60 + i64::from(parts.tm_sec)) * 1_000_000
        + i64::from(fraction);
    #[cfg(not(feature = "pg14"))]
    let micros = parts.tm_usec;
    let months = i64::from(parts.tm_year) * 12 + i64::from(parts.tm_mon);
    let days = months / 12 * 365 + months % 12 * 30 + i64::from(parts.tm_mday);
    let micros = days.saturating_mul(86_400_000_000).saturating_add(micros);
    u64::try_from(micros).ok().map(Duration::from_micros)
}

fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

/// In the session's time zone, rounded up to the second, so that "after" this time is true.
impl fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_infinite = self.0 == i64::MIN;
        let to_next_second = if is_infinite { 0 } else { (1_000_000 - self.0.rem_euclid(1_000_000)) % 1_000_000 };
        let rounded = self.0.saturating_add(to_next_second);
        // SAFETY: takes any value, and returns a static buffer that is copied before the next call.
        let text = unsafe { CStr::from_ptr(pg_sys::timestamptz_to_str(rounded)) };
        formatter.write_str(&text.to_string_lossy())
    }
}

impl IntoDatum for Timestamp {
    fn into_datum(self) -> Option<pg_sys::Datum> {
        Some(self.0.into())
    }

    fn type_oid() -> pg_sys::Oid {
        pg_sys::TIMESTAMPTZOID
    }
}

impl FromDatum for Timestamp {
    unsafe fn from_polymorphic_datum(datum: pg_sys::Datum, is_null: bool, oid: pg_sys::Oid) -> Option<Self> {
        // SAFETY: a timestamptz is stored as an int8.
        unsafe { i64::from_polymorphic_datum(datum, is_null, oid) }.map(Self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Some 30,000 years either way.
    const ORDINARY: std::ops::Range<i64> = -(1 << 60)..1 << 60;

    proptest! {
        #![proptest_config(crate::pg::seeded())]

        #[test]
        fn adding_and_subtracting_are_inverse(start in ORDINARY, micros in 0..1_u64 << 60) {
            let (start, duration) = (Timestamp(start), Duration::from_micros(micros));
            prop_assert_eq!(start + duration - duration, start);
            prop_assert_eq!((start + duration).since(start), duration);
            prop_assert_eq!(start.since(start + duration), Duration::ZERO);
        }

        #[test]
        fn arithmetic_never_wraps(start: i64, duration: Duration) {
            let start = Timestamp(start);
            prop_assert!(start - duration <= start && start <= start + duration);
            prop_assert!((start + duration).since(start) <= duration);
        }

        #[test]
        fn unix_times_keep_their_value_and_order(ms in -(1_i64 << 50)..1 << 50, other: i64) {
            prop_assert_eq!(Timestamp::from_unix_ms(ms).unix_ms(), ms);
            prop_assert_eq!(Timestamp::from_unix_ms(ms).cmp(&Timestamp::from_unix_ms(other)), ms.cmp(&other));
        }

        #[test]
        fn rounding_goes_down_also_before_2000(micros in ORDINARY) {
            let moment = Timestamp(micros);
            let second = moment.whole_second();
            prop_assert!(second <= moment && moment.since(second) < Duration::from_secs(1));
            prop_assert_eq!(second.0 % 1_000_000, 0);
            prop_assert!(Timestamp::from_unix_ms(moment.unix_ms()) <= moment);
        }
    }
}
