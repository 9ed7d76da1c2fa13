//! A choice of tasks as people type it: names, `default`, `+name` and `-name`.

use crate::words;

/// The tasks that a list leaves on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskList {
    on: Vec<Listed>,
    /// By `-name`.
    excluded: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Listed {
    task: &'static str,
    /// By its own name, and not only through `default`.
    is_named: bool,
}

impl TaskList {
    pub fn unnamed(tasks: impl IntoIterator<Item = &'static str>) -> Self {
        Self { on: tasks.into_iter().map(|task| Listed { task, is_named: false }).collect(), excluded: Vec::new() }
    }

    /// Reads from left to right. A list that begins with `+` or `-` changes `default`. The error says which item is not
    /// a task.
    pub fn parse<'a>(
        items: impl IntoIterator<Item = &'a str>,
        default: &Self,
        known: &[&'static str],
    ) -> Result<Self, &'a str> {
        let mut list = Self::default();
        for (position, item) in items.into_iter().enumerate() {
            let item = item.trim();
            let name = normalize(item.strip_prefix('+').unwrap_or(item));
            if position == 0 && item.starts_with(['+', '-']) {
                list = default.clone();
            }
            if name == "default" && !item.starts_with('-') {
                let missing = default.on.iter().filter(|listed| !list.contains(listed.task));
                list.on.extend(Vec::from_iter(missing));
                continue;
            }
            let task = *known.iter().find(|task| **task == name).ok_or(words::shortened(item))?;
            list.on.retain(|listed| listed.task != task);
            if item.starts_with('-') {
                list.excluded.push(task);
            } else {
                list.on.push(Listed { task, is_named: true });
            }
        }
        Ok(list)
    }

    pub fn contains(&self, task: &str) -> bool {
        self.on.iter().any(|listed| listed.task == task)
    }

    pub fn excludes(&self, task: &str) -> bool {
        self.excluded.contains(&task)
    }

    pub fn names(&self, task: &str) -> bool {
        self.on.iter().any(|listed| listed.task == task && listed.is_named)
    }
}

/// Lower case, with underscores for spaces and hyphens.
fn normalize(typed: &str) -> String {
    let words = typed.split(|letter: char| letter.is_whitespace() || letter == '-');
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    words.join("_").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [&str; 3] = ["state_groups", "compress", "abandoned_rooms"];

    fn parse(text: &str) -> Result<TaskList, &str> {
        TaskList::parse(text.split(','), &TaskList::unnamed(["state_groups", "compress"]), &KNOWN)
    }

    #[test]
    fn lists_change_the_default_or_replace_it() {
        let on = |text| KNOWN.map(|task| parse(text).unwrap().contains(task));
        assert_eq!(on("Abandoned-Rooms"), [false, false, true]);
        assert_eq!(on("+ abandoned rooms, -compress"), [true, false, true]);
        assert_eq!(on("abandoned_rooms, DEFAULT, - state-groups"), [false, true, true]);
        assert_eq!(on("-compress, compress"), [true, true, false]);
        assert_eq!(on("compress, -compress"), [false; 3]);
        assert_eq!([parse("-default"), parse("+"), parse("default, +x")], [Err("-default"), Err("+"), Err("+x")]);
    }

    #[test]
    fn default_names_nothing() {
        let named = ["default", "+abandoned_rooms", "+compress", "compress, default"];
        assert_eq!(named.map(|text| parse(text).unwrap().names("compress")), [false, false, true, true]);
    }
}
