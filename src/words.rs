//! Numbers and quotations as they appear in sentences for people.

use std::time::Duration;

/// `1234567` as `1,234,567`.
pub fn number(value: i64) -> String {
    let digits = value.unsigned_abs().to_string();
    let mut text = String::from(if value < 0 { "-" } else { "" });
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 row`, `2 rows`.
pub fn count(value: i64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

/// A size in the units of `pg_size_pretty`.
pub fn bytes(value: i64) -> String {
    let mut scaled = value;
    for unit in ["bytes", "kB", "MB", "GB"] {
        if scaled.unsigned_abs() < 10 * 1024 {
            return format!("{scaled} {unit}");
        }
        scaled = scaled.saturating_add(512) / 1024;
    }
    format!("{scaled} TB")
}

/// A rounded length of time, in the units that settings take.
pub fn duration(value: Duration) -> String {
    match value.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}min", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Sentences one after another, without those that are empty.
pub fn sentences(parts: impl IntoIterator<Item: AsRef<str>>) -> String {
    let parts: Vec<_> = parts.into_iter().collect();
    parts.iter().map(|part| part.as_ref().trim()).filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

/// The start of what somebody typed, to quote in a message.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well() {
        assert_eq!(number(i64::MIN), "-9,223,372,036,854,775,808");
        assert_eq!([count(1, "row"), count(1000, "row")], ["1 row", "1,000 rows"]);
        assert_eq!([bytes(10_239), bytes(560 << 20)], ["10239 bytes", "560 MB"]);
        assert_eq!([119, 3600, 604_800].map(|s| duration(Duration::from_secs(s))), ["119s", "60min", "7d"]);
    }
}
