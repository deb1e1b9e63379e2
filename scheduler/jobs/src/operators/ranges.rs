//! Range partitioning: splitters chosen from a sample, and the search among them.

use super::{common_length, prefix_of};
use crate::{Input, Task};
use shardmill_base::Result;
use shardmill_base::limits::KIB;

const PROBES_MIN: u64 = 64;
const PROBES_MAX: u64 = 8192;
const PROBE_BYTES: usize = 16 * KIB;
const KEYS_PER_PROBE: usize = 32;
/// Probes mostly wait, for a disk or for another node.
const PROBES_AT_ONCE: u64 = 8;

/// Maps keys to partitions so that the partitions, in order, hold the keys in byte order.
pub struct Ranges<'a> {
    splitters: Vec<&'a [u8]>,
    /// What all the splitters begin with.
    shared: &'a [u8],
    /// The eight bytes of each after that. Most keys are placed by these alone.
    prefixes: Vec<u64>,
    /// For each splitter, the index just past the last with the same prefix.
    ties_end: Vec<u32>,
}

impl<'a> Ranges<'a> {
    /// Samples the input's records, and picks splitters that give the partitions about equal bytes.
    pub fn sample(task: &Task, input: &Input) -> Result<Vec<u8>> {
        if task.partitions() == 1 {
            return Ok(Vec::new());
        }
        // Sorted input can be cut only where it was probed, so each partition needs a probe.
        let probes = u64::from(task.partitions()).clamp(PROBES_MIN, PROBES_MAX);
        let key_bytes_max = (task.memory() / 2 / (probes as usize * KEYS_PER_PROBE)).max(16);
        let stride = input.length() as f64 / probes as f64;
        let probe_every_nth = |first: u64| -> Result<Vec<Box<[u8]>>> {
            let (mut keys, mut random) = (Vec::new(), fastrand::Rng::with_seed(first));
            for probe in (first..probes).step_by(PROBES_AT_ONCE as usize) {
                // Jittered, because evenly spaced probes may all hit the same spot of a repeating input.
                let text = input.sample(((probe as f64 + random.f64()) * stride) as u64, PROBE_BYTES)?;
                for position in (0..text.len()).step_by(text.len().div_ceil(KEYS_PER_PROBE).max(1)) {
                    let record = &text[input.records().last_end(&text[..position]).map_or(0, |end| end + 1)..];
                    keys.push(
                        record[..input.records().first_end(record).unwrap_or(record.len()).min(key_bytes_max)].into(),
                    );
                }
            }
            Ok(keys)
        };
        let keys = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..PROBES_AT_ONCE).map(|first| scope.spawn(move || probe_every_nth(first))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a probe does not panic")).collect::<Result<Vec<_>>>()
        })?;
        Ok(choose_splitters(keys.into_iter().flatten().collect(), task.partitions() as usize))
    }

    /// From what [`Self::sample`] returned.
    pub fn new(sampled: &'a [u8]) -> Self {
        let splitters: Vec<_> =
            sampled.split_inclusive(|&byte| byte == b'\n').map(|line| &line[..line.len() - 1]).collect();
        let shared = splitters.first().zip(splitters.last()).map_or(&[][..], |(a, z)| &a[..common_length(a, z)]);
        let prefixes: Vec<_> = splitters.iter().map(|splitter| prefix_of(&splitter[shared.len()..])).collect();
        let ties_end = prefixes.iter().map(|prefix| prefixes.partition_point(|other| other <= prefix) as u32).collect();
        Self { splitters, shared, prefixes, ties_end }
    }

    /// The number of splitters that are at most `key`.
    #[inline]
    pub fn partition(&self, key: &[u8]) -> u32 {
        if !self.shared.is_empty() && !key.starts_with(self.shared) {
            return if key < self.shared { 0 } else { self.splitters.len() as u32 };
        }
        let prefix = prefix_of(&key[self.shared.len()..]);
        let below = self.prefixes.partition_point(|&other| other < prefix);
        if self.prefixes.get(below) != Some(&prefix) {
            return below as u32;
        }
        (below + self.splitters[below..self.ties_end[below] as usize].partition_point(|&splitter| splitter <= key))
            as u32
    }

    /// Whether all the keys of `partition` are equal, so that it needs no sorting however large it is.
    pub fn holds_one_key(&self, partition: u32) -> bool {
        let bounds = (partition as usize).checked_sub(1).and_then(|lower| self.splitters.get(lower..lower + 2));
        bounds.is_some_and(|bounds| bounds[1].strip_prefix(bounds[0]) == Some(&[0]))
    }
}

/// At most `partitions - 1` splitters, one per line. A key that would fill a partition gets one to itself.
fn choose_splitters(mut keys: Vec<Box<[u8]>>, partitions: usize) -> Vec<u8> {
    keys.sort_unstable();
    let cuts: Vec<_> = (1..partitions).map(|cut| cut * keys.len() / partitions).filter(|_| !keys.is_empty()).collect();
    let mut splitters = Vec::new();
    for same in cuts.chunk_by(|&a, &b| keys[a] == keys[b]) {
        let key = &keys[same[0]];
        if same.len() > 1 {
            splitters.extend([key.to_vec(), [key, &[0][..]].concat()]);
        } else {
            // The shortest prefix that still parts it from the key before.
            let needed = same[0].checked_sub(1).map_or(0, |before| common_length(&keys[before], key)) + 1;
            splitters.push(key[..needed.min(key.len())].to_vec());
        }
    }
    splitters.dedup();
    splitters.into_iter().flat_map(|splitter| splitter.into_iter().chain([b'\n'])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operators::tests::{awkward_keys, seeded};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn partitions_follow_byte_order(sample in awkward_keys(), mut keys in awkward_keys(), partitions in 1..40usize) {
            let sampled = choose_splitters(sample.iter().map(|key| key[..].into()).collect(), partitions);
            let ranges = Ranges::new(&sampled);
            keys.extend(sample);
            keys.sort();
            for pair in keys.windows(2) {
                let [low, high] = [&pair[0], &pair[1]].map(|key| ranges.partition(key));
                prop_assert!(low <= high && (high as usize) < partitions);
                prop_assert!(low < high || !ranges.holds_one_key(low) || pair[0] == pair[1]);
            }
        }
    }

    #[test]
    fn a_heavy_key_gets_its_own_partition() {
        let sampled = choose_splitters(["a", "m", "m", "m", "m", "z"].map(|key| key.as_bytes().into()).into(), 4);
        let ranges = Ranges::new(&sampled);
        assert_eq!(
            ["l", "m", "ma"].map(|key| ranges.holds_one_key(ranges.partition(key.as_bytes()))),
            [false, true, false]
        );
    }
}
