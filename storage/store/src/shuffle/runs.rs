//! Batches in memory: the pushes as they came, and an index that groups them into a run for each partition.

use bytes::Bytes;
use shardmill_base::batch::Header;
use std::ops::Range;

/// With room for the list to double, and to be sorted.
pub const INDEX_BYTES_PER_BATCH: usize = 3 * size_of::<Entry>();

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub partition: u32,
    push: u32,
    offset: u32,
    pub length: u32,
}

#[derive(Default)]
pub struct Runs {
    pushes: Vec<Bytes>,
    /// In the order that they came, and after [`Self::grouped`] by partition first.
    entries: Vec<Entry>,
    bytes: usize,
}

impl Runs {
    /// `headers` are those of the batches that `push` starts with.
    pub fn add(&mut self, push: Bytes, headers: impl Iterator<Item = Header>) {
        let (index, mut end) = (self.pushes.len() as u32, 0);
        self.entries.extend(headers.map(|header| {
            let length = header.batch_bytes() as u32;
            end += length;
            Entry { partition: header.partition.get(), push: index, offset: end - length, length }
        }));
        self.bytes += end as usize;
        self.pushes.push(push);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// A counting sort.
    pub fn grouped(self) -> Self {
        let partitions = self.entries.iter().map(|entry| entry.partition as usize);
        let (first, last) = (partitions.clone().min().unwrap_or(0), partitions.clone().max().unwrap_or(0));
        let (mut places, mut entries) = (vec![0u32; last - first + 1], vec![Entry::default(); self.entries.len()]);
        partitions.for_each(|partition| places[partition - first] += 1);
        places.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for entry in &self.entries {
            let place = &mut places[entry.partition as usize - first];
            (entries[*place as usize], *place) = (*entry, *place + 1);
        }
        Self { entries, ..self }
    }

    /// The entries of these partitions.
    pub fn find(&self, partitions: &Range<u32>) -> Range<usize> {
        let place = |partition| self.entries.partition_point(|entry| entry.partition < partition);
        place(partitions.start)..place(partitions.end)
    }

    pub fn batch(&self, entry: Entry) -> &[u8] {
        &self.pushes[entry.push as usize][entry.offset as usize..][..entry.length as usize]
    }

    pub fn header(&self, entry: Entry) -> Header {
        Header::peek(self.batch(entry)).expect("a batch has a header")
    }

    /// It keeps its whole push in memory.
    pub fn lend(&self, entry: Entry) -> Bytes {
        self.pushes[entry.push as usize].slice_ref(self.batch(entry))
    }
}
