//! Seeded map attempts, and an exact model of what each reader of their shuffle must see.

use futures::future::try_join_all;
use shardmill_base::Result;
use shardmill_client::shuffle::{Compression, MapAttempt, ReaderOptions, Shuffle, ShuffleWriter, WriterOptions};
use std::ops::Range;

/// Its partition, its map, and a number that says what its bytes are.
pub type Record = (u32, u32, u64);

/// The number, and then up to 4 KB that compress well for some numbers and not at all for others.
fn bytes(number: u64) -> Vec<u8> {
    let mut record = vec![number as u8; 8 + (number % 4001) as usize];
    if number.is_multiple_of(3) {
        fastrand::Rng::with_seed(number).fill(&mut record);
    }
    record[..8].copy_from_slice(&number.to_le_bytes());
    record
}

pub fn attempts(maps: Range<u32>, attempt: u32) -> Vec<MapAttempt> {
    maps.map(|map| MapAttempt { map, attempt }).collect()
}

/// An attempt under way. No two deal their records out alike.
pub struct Dealer {
    writer: ShuffleWriter,
    random: fastrand::Rng,
    map: u32,
    dealt: Vec<Record>,
}

impl Dealer {
    pub fn new(shuffle: &Shuffle, attempt: MapAttempt) -> Self {
        let generation = shuffle.layout().name.generation;
        let mut random = fastrand::Rng::with_seed((generation << 20 | attempt.map << 8 | attempt.attempt).into());
        let compression = [Compression::None, Compression::Lz4, Compression::Zstd][random.usize(..3)];
        let options = WriterOptions { buffer_bytes: [4000, 400_000, 4 << 20][random.usize(..3)], compression };
        Self { writer: shuffle.writer(attempt, options), random, map: attempt.map, dealt: Vec::new() }
    }

    /// Partition 1 stays empty, and partition 2 gets half of the records.
    pub async fn deal(mut self, records: usize) -> Result<Self> {
        for _ in 0..records {
            let (any, number) = (self.random.u32(..self.writer.partitions()), self.random.u64(..));
            let partition = if any == 1 || self.random.bool() { 2 } else { any };
            self.writer.write(partition, &bytes(number)).await?;
            self.dealt.push((partition, self.map, number));
        }
        Ok(self)
    }

    pub async fn commit(self) -> Result<Vec<Record>> {
        self.writer.commit().await.map(|()| self.dealt)
    }
}

/// Runs the attempts side by side, each with up to `records`.
pub async fn run_maps(shuffle: &Shuffle, attempts: &[MapAttempt], records: usize) -> Result<Vec<Record>> {
    let run = async |&attempt: &MapAttempt| {
        Dealer::new(shuffle, attempt).deal(records * (attempt.map as usize % 4) / 3).await?.commit().await
    };
    Ok(try_join_all(attempts.iter().map(run)).await?.concat())
}

pub async fn read(shuffle: &Shuffle, partitions: Range<u32>, options: ReaderOptions) -> Result<Vec<Record>> {
    let (mut reader, mut records) = (shuffle.reader(partitions, options), Vec::new());
    while let Some(batch) = reader.next().await? {
        let mut rest = &batch.records[..];
        for _ in 0..batch.count {
            let number = u64::from_le_bytes(*rest.first_chunk().unwrap());
            rest = rest.strip_prefix(&bytes(number)[..]).expect("a record is whole");
            records.push((batch.partition, batch.map, number));
        }
        assert!(rest.is_empty());
    }
    assert!(records.is_sorted_by_key(|record| record.0));
    records.sort_unstable();
    Ok(records)
}

/// Reads it whole, in ranges of partitions, and in slices of maps, with buffers large and small.
pub async fn check(shuffle: &Shuffle, expected: &[Record]) -> Result<()> {
    let (mut expected, partitions) = (expected.to_vec(), shuffle.layout().partitions);
    expected.sort_unstable();
    let (mut random, mut sizes) = (fastrand::Rng::with_seed(1), vec![(0, 0); partitions as usize]);
    for &(partition, _, number) in &expected {
        let (records, length) = &mut sizes[partition as usize];
        (*records, *length) = (*records + 1, *length + bytes(number).len() as u64);
    }
    assert!(shuffle.sizes().await?.iter().map(|tally| (tally.records, tally.bytes)).eq(sizes));
    let mut reads = vec![(0..partitions, None, 8 << 20), (0..partitions, None, 100_000), (0..2, None, 1)];
    for maps in [0..2, 2..3, 3..7, 7..u32::MAX] {
        let (first, buffer_bytes) = (random.u32(..partitions), 1 << random.u32(14..23));
        reads.push((2..3, Some(maps.clone()), buffer_bytes));
        reads.push((first..partitions.min(first + 5), random.bool().then_some(maps), buffer_bytes));
    }
    for (range, maps, buffer_bytes) in reads {
        let is_in = |it: &&Record| range.contains(&it.0) && maps.as_ref().is_none_or(|maps| maps.contains(&it.1));
        let found = read(shuffle, range.clone(), ReaderOptions { buffer_bytes, maps: maps.clone() }).await?;
        assert!(
            found.iter().eq(expected.iter().filter(is_in)),
            "partitions {range:?}, maps {maps:?}, in {buffer_bytes}"
        );
    }
    Ok(())
}
