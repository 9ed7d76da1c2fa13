//! Interns strings of bytes as numbers, at about 25 bytes each beyond the text.

use std::hash::{BuildHasher, RandomState};

use prefetch_index::prefetch_index;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Interner {
    text: Vec<u8>,
    ends: Vec<u32>,
    /// From a hash to a number. Of two strings with one hash, the second takes the next free value.
    index: FxHashMap<u32, u32>,
    /// Keyed, since anyone in a room chooses state keys.
    hasher: RandomState,
}

impl Interner {
    pub fn number(&mut self, name: &[u8], guess: u32) -> u32 {
        self.find(name, guess).unwrap_or_else(|free| {
            let number = self.ends.len() as u32;
            self.text.extend_from_slice(name);
            self.ends.push(self.text.len() as u32);
            self.index.insert(free, number);
            number
        })
    }

    /// The number, or else where in the index it would go. A right guess saves the hashing.
    pub fn find(&self, name: &[u8], guess: u32) -> Result<u32, u32> {
        if (guess as usize) < self.count() && self.name(guess) == name {
            return Ok(guess);
        }
        let mut hash = self.hasher.hash_one(name) as u32;
        while let Some(&number) = self.index.get(&hash) {
            if self.name(number) == name {
                return Ok(number);
            }
            hash = hash.wrapping_add(1);
        }
        Err(hash)
    }

    pub fn name(&self, number: u32) -> &[u8] {
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.text[start as usize..self.ends[number as usize] as usize]
    }

    /// Asks the processor to bring a name into its cache. The number need not be in use.
    pub fn prefetch(&self, number: u32) {
        if let Some(&[start, end]) = self.ends.get(number.saturating_sub(1) as usize..).and_then(<[_]>::first_chunk) {
            prefetch_index(&self.text, start as usize);
            prefetch_index(&self.text, end as usize);
        }
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + 25 * self.count()
    }
}
