//! The value of `synapse_prune.work_hours`.

use std::str::FromStr;
use std::time::Duration;

use crate::words;

const DAY: u32 = 86_400;

/// Windows of the day, as seconds from midnight. One whose end is before its start runs across midnight.
#[derive(Debug, PartialEq, Eq)]
pub struct WorkHours(Vec<(u32, u32)>);

impl WorkHours {
    /// Time until the next window opens; `None` inside one.
    pub fn closed_for(&self, second_of_day: u32) -> Option<Duration> {
        let mut nearest = u32::MAX;
        for &(start, end) in &self.0 {
            let is_all_day = end == start + DAY;
            if is_all_day || seconds_between(start, second_of_day) < seconds_between(start, end) {
                return None;
            }
            nearest = nearest.min(seconds_between(second_of_day, start));
        }
        let is_always_open = self.0.is_empty();
        (!is_always_open).then(|| Duration::from_secs(nearest.into()))
    }
}

impl FromStr for WorkHours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "Write windows on the 24-hour clock, as 01:00-05:00, or as 23:00-5:00, 12:00-13:00.";
        let mut windows = Vec::new();
        for item in super::items(text) {
            let Some(window) = window(item) else {
                return Err(format!("\"{}\" is no window of time. {form}", words::shortened(item)));
            };
            windows.push(window);
        }
        Ok(Self(windows))
    }
}

/// Forwards on the clock, past midnight if need be.
fn seconds_between(from: u32, to: u32) -> u32 {
    (to + DAY - from % DAY) % DAY
}

fn window(text: &str) -> Option<(u32, u32)> {
    let (start, end) = text.split_once(['-', '–'])?;
    let start = second_of_day(start)? % DAY;
    let end = second_of_day(end)?;
    (start != end).then_some((start, end))
}

fn second_of_day(text: &str) -> Option<u32> {
    let (hour, minute) = text.trim().split_once(':')?;
    let hour: u8 = hour.parse().ok()?;
    let minute: u8 = minute.parse().ok()?;
    let second = u32::from(hour) * 3600 + u32::from(minute) * 60;
    (minute < 60 && second <= DAY).then_some(second)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours_closed(setting: &str, hour: u32) -> Option<u64> {
        setting.parse::<WorkHours>().unwrap().closed_for(hour * 3600).map(|wait| wait.as_secs() / 3600)
    }

    #[test]
    fn windows_open_and_close() {
        assert_eq!([0, 1, 4, 5].map(|hour| hours_closed("01:00-05:00", hour)), [Some(1), None, None, Some(20)]);
        assert_eq!([22, 23, 0, 5].map(|hour| hours_closed("23:00 - 5:00,", hour)), [Some(1), None, None, Some(18)]);
        assert_eq!(hours_closed("1:00-2:00, 12:00-13:00", 9), Some(3));
        assert_eq!([hours_closed("", 9), hours_closed("0:00-24:00", 9), hours_closed("22:00-24:00", 23)], [None; 3]);
    }

    #[test]
    fn other_forms_are_refused() {
        for text in ["1-5", "01:00", "25:00-26:00", "1:60-2:00", "1am-5am", "03:00-03:00"] {
            assert!(text.parse::<WorkHours>().unwrap_err().contains("01:00-05:00"), "{text}");
        }
    }
}
