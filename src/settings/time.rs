//! Settings that are a length of time. They are strings, since the server's units accept `'7d'` but not `'7 days'`.

use std::time::Duration;

use crate::pg::guc::Text;
use crate::pg::parse_interval;

const UNITS: [(u64, &str); 5] = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s"), (1, "ms")];
const FORM: &str = "Write a length of time with its unit, as '7 days', '12h' or '90 minutes'.";

/// What a number without a unit means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NoUnit {
    Milliseconds,
    Seconds,
    /// Whoever writes 14 for how long something is kept does not mean seconds, and would lose it.
    Refused,
}

pub struct Time {
    pub(super) text: Text,
    pub(super) no_unit: NoUnit,
    pub(super) limits: (Duration, Duration),
}

impl Time {
    pub fn duration(&self) -> Duration {
        self.parse(&self.text.get()).expect("checked when it was set")
    }

    /// In milliseconds.
    pub fn get(&self) -> i64 {
        self.duration().as_millis() as i64
    }

    /// The error says what is wrong and gives the accepted form.
    pub(super) fn parse(&self, typed: &str) -> Result<Duration, String> {
        let text = typed.trim_matches(|letter: char| letter.is_whitespace() || "'\",".contains(letter));
        let step = if self.no_unit == NoUnit::Milliseconds { 0.001 } else { 1.0 };
        let seconds = match text.parse::<f64>().ok().filter(|number| number.is_finite()) {
            Some(number) if number != 0.0 && self.no_unit == NoUnit::Refused => {
                return Err(format!("A number without a unit would mean seconds. {FORM}"));
            }
            Some(number) => number * step,
            None => self.parse_with_units(text)?.as_secs_f64(),
        };
        let (least, most) = self.limits;
        let rounded = Duration::from_millis(((seconds / step).round() * step * 1000.0).round() as u64);
        if seconds < 0.0 || !(least..=most).contains(&rounded) {
            return Err(format!("Give from {} to {}.", canonical(least), canonical(most)));
        }
        Ok(rounded)
    }

    fn parse_with_units(&self, text: &str) -> Result<Duration, String> {
        let mut words = text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()).peekable();
        let has_unit = words.peek().is_some() || text.contains(':');
        let is_iso_8601 = text.starts_with('P');
        if self.no_unit == NoUnit::Refused && !is_iso_8601 && words.any(|word| word.eq_ignore_ascii_case("m")) {
            return Err("The unit m would mean minutes. Write 'min' or 'months'.".into());
        }
        // How far a minus sign reaches depends on IntervalStyle.
        parse_interval(text).filter(|_| has_unit && !text.contains('-')).ok_or_else(|| FORM.into())
    }
}

/// As SHOW gives the server's own settings: in the largest unit that leaves no fraction.
pub fn canonical(time: Duration) -> String {
    let ms = time.as_millis() as u64;
    let unit = UNITS.into_iter().find(|(length, _)| ms >= *length && ms.is_multiple_of(*length));
    unit.map_or_else(|| "0".into(), |(length, name)| format!("{}{name}", ms / length))
}
