//! A combiner that counts keys.
//!
//! A short key lives in its slot, so counting it touches one cache line, and a batch's slots are fetched ahead.
//! No general hash map offers that, and it is most of a word count's time.

use super::prefetch;
use foldhash::HashMap;
use shardmill_base::{Buffer, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The sixteenth byte holds the length.
const SHORT_KEY_BYTES_MAX: usize = 15;
const SLOTS_FIRST: usize = 1 << 12;
/// What a long key costs beyond its bytes, with room for its map to double.
const LONG_KEY_OVERHEAD: usize = 96;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Slot {
    key: [u64; 2],
    /// Zero in a free slot.
    count: u64,
}

pub struct Counts {
    table: Buffer,
    used: usize,
    seeds: [u64; 2],
    batch: Vec<([u64; 2], usize)>,
    long: HashMap<Box<[u8]>, u64>,
    long_bytes: usize,
    memory: usize,
}

fn empty_table(slots: usize) -> Buffer {
    let mut table = Buffer::new(slots * size_of::<Slot>());
    table.fill(0);
    table
}

fn slots(table: &mut Buffer) -> &mut [Slot] {
    <[Slot]>::mut_from_bytes(table).expect("buffers are aligned")
}

#[inline]
fn hash(key: [u64; 2], seeds: [u64; 2]) -> usize {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    fold(fold(key[0] ^ seeds[0], key[1] ^ seeds[1]), 0x9e37_79b9_7f4a_7c15) as usize
}

/// The key's slot, or the free one where it belongs.
#[inline]
fn find(slots: &mut [Slot], key: [u64; 2], mut position: usize) -> &mut Slot {
    loop {
        position &= slots.len() - 1;
        let slot = &slots[position];
        if (slot.key[0] ^ key[0]) | (slot.key[1] ^ key[1]) == 0 || slot.count == 0 {
            return &mut slots[position];
        }
        position += 1;
    }
}

/// For each length, the mask that keeps that many bytes.
const KEEP: [u128; SHORT_KEY_BYTES_MAX + 1] = {
    let (mut masks, mut length) = ([0; SHORT_KEY_BYTES_MAX + 1], 0);
    while length < masks.len() {
        masks[length] = (1 << (8 * length)) - 1;
        length += 1;
    }
    masks
};

#[inline]
fn short_key(text: &[u8], length: usize) -> [u64; 2] {
    let bytes =
        text.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)));
    let key = u128::from_le_bytes(bytes) & KEEP[length] | (length as u128) << 120;
    [key as u64, (key >> 64) as u64]
}

impl Counts {
    /// It asks to be drained before it outgrows `memory` bytes.
    pub fn new(memory: usize) -> Self {
        let seeds = [fastrand::u64(..), fastrand::u64(..)];
        Self {
            table: empty_table(SLOTS_FIRST),
            used: 0,
            seeds,
            batch: Vec::new(),
            long: HashMap::default(),
            long_bytes: 0,
            memory,
        }
    }

    /// Counts each key, given as its start and end in `text`.
    pub fn add(&mut self, text: &[u8], keys: &[[u32; 2]]) {
        while 2 * (self.used + keys.len()) > self.table.len() / size_of::<Slot>() + self.used / 2 {
            self.grow();
        }
        let slots = slots(&mut self.table);
        self.batch.clear();
        for &[start, end] in keys {
            let (start, end) = (start as usize, end as usize);
            if end - start <= SHORT_KEY_BYTES_MAX {
                let key = short_key(&text[start..], end - start);
                let position = hash(key, self.seeds) & (slots.len() - 1);
                prefetch(&slots[position]);
                self.batch.push((key, position));
            } else if let Some(count) = self.long.get_mut(&text[start..end]) {
                *count += 1;
            } else {
                self.long.insert(text[start..end].into(), 1);
                self.long_bytes += end - start + LONG_KEY_OVERHEAD;
            }
        }
        for &(key, position) in &self.batch {
            let slot = find(slots, key, position);
            self.used += usize::from(slot.count == 0);
            *slot = Slot { key, count: slot.count + 1 };
        }
    }

    fn grow(&mut self) {
        let larger = empty_table(2 * self.table.len() / size_of::<Slot>());
        let mut old = std::mem::replace(&mut self.table, larger);
        let larger = slots(&mut self.table);
        for slot in slots(&mut old).iter().filter(|slot| slot.count > 0) {
            *find(larger, slot.key, hash(slot.key, self.seeds)) = *slot;
        }
    }

    /// Whether the next batch could take it past its memory.
    pub fn is_full(&self) -> bool {
        let may_grow = 2 * self.used > self.table.len() / size_of::<Slot>();
        self.long_bytes + self.table.len() * if may_grow { 3 } else { 1 } > self.memory
    }

    /// Empties it, calling `visit` with each key and its count.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        (self.used, self.long_bytes) = (0, 0);
        for slot in slots(&mut self.table).iter_mut().filter(|slot| slot.count > 0) {
            let bytes = (u128::from(slot.key[1]) << 64 | u128::from(slot.key[0])).to_le_bytes();
            visit(&bytes[..bytes[SHORT_KEY_BYTES_MAX].into()], std::mem::take(&mut slot.count))?;
        }
        std::mem::take(&mut self.long).into_iter().try_for_each(|(key, count)| visit(&key, count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn it_agrees_with_a_map_while_it_grows_and_drains() {
        let mut random = fastrand::Rng::with_seed(1);
        let text: Vec<u8> = (0..50_000).map(|_| [0, b'a', 0xff][random.usize(..3)]).collect();
        let (mut counts, mut expected, mut counted) = (Counts::new(1 << 20), BTreeMap::new(), BTreeMap::new());
        for round in 1..=200 {
            let keys: Vec<_> = (0..500)
                .map(|_| (random.u32(..=50_000), random.u32(..20)))
                .map(|(end, length)| [end.saturating_sub(length), end])
                .collect();
            keys.iter().for_each(|&[start, end]| {
                *expected.entry(text[start as usize..end as usize].to_vec()).or_insert(0) += 1
            });
            counts.add(&text, &keys);
            if counts.is_full() || round == 200 {
                counts
                    .drain(|key, count| {
                        *counted.entry(key.to_vec()).or_insert(0) += count;
                        Ok(())
                    })
                    .unwrap();
            }
        }
        assert!(counted == expected);
    }
}
