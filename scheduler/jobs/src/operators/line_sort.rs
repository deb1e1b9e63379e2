//! Sorts lines in memory by sorting integers: a few bytes of each line, packed with its index.
//!
//! Lines that tie go round again on their next bytes, so no line is compared from its start twice.

use super::{common_length, prefetch, prefix_of};
use crate::Batch;
use std::ops::Range;

/// What indexing one line costs.
pub const BYTES_PER_LINE: usize = size_of::<&[u8]>() + size_of::<u64>();
/// A key says how many of its bytes the line really has, so that a line sorts before itself followed by NUL.
const LENGTH_BITS: u32 = 3;
/// Fewer lines than this are quicker to compare directly.
const GROUP_MIN: usize = 4;
const LOOKAHEAD: usize = 16;

pub struct SortedLines<'a> {
    /// Each with its newline.
    lines: Vec<&'a [u8]>,
    keys: Vec<u64>,
    index_mask: u64,
}

impl<'a> SortedLines<'a> {
    pub fn new(batches: &'a [Batch]) -> Self {
        let mut lines = Vec::with_capacity(batches.iter().map(|batch| batch.count).sum());
        for Batch { records, .. } in batches {
            let mut start = 0;
            lines.extend(
                memchr::memchr_iter(b'\n', records).map(|end| &records[std::mem::replace(&mut start, end + 1)..=end]),
            );
        }
        let index_mask = lines.len().next_power_of_two() as u64 - 1;
        let mut sorted = Self { keys: (0..lines.len() as u64).collect(), lines, index_mask };
        let mut groups = vec![(0..sorted.keys.len(), 0)];
        while let Some((group, depth)) = groups.pop() {
            sorted.sort_group(group, depth, &mut groups);
        }
        sorted
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a [u8]> {
        let line = |position: usize| self.keys.get(position).map(|key| &self.lines[(key & self.index_mask) as usize]);
        // Sorted order is random order in memory, so each line's entry is fetched ahead, and then its bytes.
        (0..).map_while(move |position| {
            line(position + 2 * LOOKAHEAD).into_iter().for_each(prefetch);
            if let Some(soon) = line(position + LOOKAHEAD) {
                [0, soon.len() / 2, soon.len() - 1].into_iter().for_each(|at| prefetch(&soon[at]));
            }
            line(position).copied()
        })
    }

    /// Sorts lines that agree on their first `depth` bytes, and adds those that still tie to `groups`.
    fn sort_group(&mut self, group: Range<usize>, mut depth: usize, groups: &mut Vec<(Range<usize>, usize)>) {
        let (lines, index_mask, keys) = (&self.lines, self.index_mask, &mut self.keys[group.clone()]);
        let text = |key: u64, depth: usize| {
            let line = lines[(key & index_mask) as usize];
            &line[depth..line.len() - 1]
        };
        if keys.len() < GROUP_MIN {
            return keys.sort_unstable_by_key(|&key| text(key, depth));
        }
        // In doubling steps, so that one late mismatch wastes no more than has been gained.
        let mut step = 32;
        loop {
            let mut shared = text(keys[0], depth);
            shared = &shared[..step.min(shared.len())];
            for &key in keys.iter() {
                shared = &shared[..common_length(shared, text(key, depth))];
                if shared.is_empty() {
                    break;
                }
            }
            depth += shared.len();
            if shared.len() < step {
                break;
            }
            step *= 2;
        }

        let index_bits = index_mask.count_ones();
        let key_bytes = ((u64::BITS - index_bits - LENGTH_BITS) / 8) as usize;
        let byte_mask = !(u64::MAX >> (8 * key_bytes));
        for key in keys.iter_mut() {
            let text = text(*key, depth);
            *key = prefix_of(text) & byte_mask | (text.len().min(key_bytes) as u64) << index_bits | *key & index_mask;
        }
        keys.sort_unstable();
        let mut start = group.start;
        for tied in keys.chunk_by(|a, b| a ^ b <= index_mask) {
            if tied.len() > 1 && (tied[0] >> index_bits) % (1 << LENGTH_BITS) == key_bytes as u64 {
                groups.push((start..start + tied.len(), depth + key_bytes));
            }
            start += tied.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operators::tests::{awkward_keys, seeded};

    proptest::proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn it_agrees_with_comparing_bytes(mut keys in awkward_keys()) {
            let batch = |keys: &[Vec<u8>]| Batch { partition: 0, map: 0, records: [keys.join(&b'\n'), vec![b'\n']].concat().into(), count: keys.len() };
            let batches: Vec<_> = keys.chunks(7).map(batch).collect();
            let sorted: Vec<_> = SortedLines::new(&batches).iter().map(|line| line[..line.len() - 1].to_vec()).collect();
            keys.sort();
            proptest::prop_assert_eq!(sorted, keys);
        }
    }
}
