//! Sorts records in memory by sorting integers: a few bytes of each key, packed with its record's index.
//!
//! Keys that tie go round again on their next bytes, so no key is compared from its start twice.

use super::{Comparator, common_length, prefix_of};
use crate::framing::Framing;
use shardmill_base::prefetch;
use std::ops::Range;

/// What indexing one record costs.
pub const BYTES_PER_RECORD: usize = size_of::<&[u8]>() + size_of::<u64>();
/// An integer says how many of its bytes the key really has, so that a key sorts before itself followed by NUL.
const LENGTH_BITS: u32 = 3;
/// Fewer keys than this are quicker to compare directly.
const GROUP_MIN: usize = 4;
const LOOKAHEAD: usize = 16;

#[derive(Default)]
pub struct KeyOrder<'a> {
    records: Vec<&'a [u8]>,
    keys: Vec<u64>,
    index_mask: u64,
}

impl<'a> KeyOrder<'a> {
    /// The batches hold `count` records in all.
    pub fn new<F: Framing>(
        batches: impl Iterator<Item = &'a [u8]>,
        count: usize,
        compare: Option<&Comparator>,
    ) -> Self {
        let mut records = Vec::with_capacity(count);
        batches.for_each(|batch| records.extend(F::split(batch)));
        let index_mask = records.len().next_power_of_two() as u64 - 1;
        let mut sorted = Self { keys: (0..records.len() as u64).collect(), records, index_mask };
        if let Some(compare) = compare {
            sorted.records.sort_unstable_by(|a, b| compare(F::key(a), F::key(b)));
            return sorted;
        }
        let mut groups = vec![(0..sorted.keys.len(), 0)];
        while let Some((group, depth)) = groups.pop() {
            sorted.sort_group::<F>(group, depth, &mut groups);
        }
        sorted
    }

    /// Positions are expected to rise one by one.
    #[inline]
    pub fn get(&self, position: usize) -> Option<&'a [u8]> {
        let record =
            |position: usize| self.keys.get(position).map(|key| &self.records[(key & self.index_mask) as usize]);
        // Sorted order is random order in memory, so each record's entry is fetched ahead, and then its bytes.
        record(position + 2 * LOOKAHEAD).into_iter().for_each(prefetch);
        if let Some(soon) = record(position + LOOKAHEAD) {
            [0, soon.len() / 2, soon.len() - 1].into_iter().for_each(|at| prefetch(&soon[at]));
        }
        record(position).copied()
    }

    /// Sorts keys that agree on their first `depth` bytes, and adds those that still tie to `groups`.
    fn sort_group<F: Framing>(
        &mut self,
        group: Range<usize>,
        mut depth: usize,
        groups: &mut Vec<(Range<usize>, usize)>,
    ) {
        let (records, index_mask, keys) = (&self.records, self.index_mask, &mut self.keys[group.clone()]);
        let text = |key: u64, depth: usize| &F::key(records[(key & index_mask) as usize])[depth..];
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
    use crate::framing::PairFraming;
    use crate::operators::tests::{awkward_keys, seeded};

    proptest::proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn it_agrees_with_comparing_bytes(mut keys in awkward_keys()) {
            let mut batch = Vec::new();
            keys.iter().for_each(|key| PairFraming::append(key, &[7; 300][..key.len() * 3], &mut batch));
            let order = KeyOrder::new::<PairFraming>([&batch[..]].into_iter(), 0, None);
            let sorted: Vec<_> = (0..).map_while(|position| order.get(position)).map(PairFraming::key).collect();
            keys.sort();
            proptest::prop_assert_eq!(sorted, keys);
        }
    }
}
