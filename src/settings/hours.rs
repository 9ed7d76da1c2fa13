//! The value of `synapse_prune.work_hours`.

use std::str::FromStr;
use std::time::Duration;

const DAY: u32 = 86_400;

/// Windows of the day, as seconds from midnight. One whose end is before its start runs across midnight.
#[derive(Debug, PartialEq, Eq)]
pub struct WorkHours(Vec<(u32, u32)>);

impl WorkHours {
    /// Time until the next window opens; `None` inside one.
    pub fn closed_for(&self, second_of_day: u32) -> Option<Duration> {
        let after = |from: u32, to: u32| (to + DAY - from % DAY) % DAY;
        let is_inside =
            |&(start, end): &(u32, u32)| end == start + DAY || after(start, second_of_day) < after(start, end);
        if self.0.iter().any(is_inside) {
            return None;
        }
        self.0.iter().map(|&(start, _)| Duration::from_secs(after(second_of_day, start).into())).min()
    }
}

impl FromStr for WorkHours {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "Write windows on the 24-hour clock, as 01:00-05:00, or as 23:00-5:00, 12:00-13:00.";
        super::items(text)
            .map(|item| window(item).ok_or_else(|| format!("\"{item}\" is no window of time. {form}")))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

fn window(text: &str) -> Option<(u32, u32)> {
    let (start, end) = text.split_once(['-', '–'])?;
    Some((second_of_day(start)? % DAY, second_of_day(end)?)).filter(|(start, end)| start != end)
}

fn second_of_day(text: &str) -> Option<u32> {
    let (hour, minute) = text.trim().split_once(':')?;
    let (hour, minute) = (u32::from(hour.parse::<u8>().ok()?), u32::from(minute.parse::<u8>().ok()?));
    Some(hour * 3600 + minute * 60).filter(|second| minute < 60 && *second <= DAY)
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
