//! Shuffle batches: the records that one map attempt sends to one partition at one time.

use crate::{ErrorKind, Result};
use bytes::Bytes;
use std::ops::Range;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// Covers the rest of the header, then the records.
    pub crc: U32,
    pub length: U32,
    pub records: U32,
    pub partition: U32,
    pub map: U32,
    pub attempt: U32,
    /// Numbers the attempt's pushes.
    pub sequence: U32,
    /// How much shorter compression has made it. Above zero, the body is a codec's number and then its output.
    pub saved_bytes: U32,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

#[inline]
fn checksum(batch: &[u8]) -> u32 {
    crc32fast::hash(&batch[size_of::<U32>()..])
}

impl Header {
    /// The header at the start of `bytes`, if they are long enough.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        Self::read_from_prefix(bytes).ok().map(|(header, _)| header)
    }

    /// The whole batch, header included.
    #[inline]
    pub fn batch_bytes(&self) -> usize {
        HEADER_BYTES + self.length.get() as usize
    }

    /// The records, uncompressed.
    #[inline]
    pub fn record_bytes(&self) -> u64 {
        u64::from(self.length.get()) + u64::from(self.saved_bytes.get())
    }

    /// Batches are passed over on their headers alone, so a total must show damage to those fields too.
    #[inline]
    fn fingerprint(&self) -> u64 {
        let mix =
            |sum: u64, field: U32| (sum ^ u64::from(field.get())).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        [self.crc, self.partition, self.map, self.attempt, self.sequence].into_iter().fold(0, mix)
    }

    /// Writes the header, with its checksum, in front of the records in `batch`.
    #[inline]
    pub fn stamp(&mut self, batch: &mut [u8]) {
        batch[..HEADER_BYTES].copy_from_slice(self.as_bytes());
        self.crc = checksum(batch).into();
        batch[..size_of::<U32>()].copy_from_slice(self.crc.as_bytes());
    }
}

/// The whole batches that `bytes` start with, unchecked: each one's header, and what follows that.
pub fn bodies(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::peek(bytes)?;
        Some((header, &bytes.split_off(..header.batch_bytes())?[HEADER_BYTES..]))
    })
}

pub fn headers(bytes: &[u8]) -> impl Iterator<Item = Header> {
    bodies(bytes).map(|(header, _)| header)
}

/// The whole batches that start `range` and fit in `room`, and at least one. `None` if the first runs past the range.
pub async fn read_whole<F>(range: Range<u64>, room: u64, read: impl Fn(Range<u64>) -> F) -> Result<Option<Bytes>>
where
    F: Future<Output = Result<Bytes>>,
{
    let mut wanted = room.max(HEADER_BYTES as u64);
    loop {
        let mut bytes = read(range.start..range.end.min(range.start.saturating_add(wanted))).await?;
        if let length @ 1.. = headers(&bytes).map(|header| header.batch_bytes()).sum() {
            return Ok(Some(bytes.split_to(length)));
        }
        match Header::peek(&bytes).map(|header| header.batch_bytes() as u64) {
            Some(first) if first > wanted && first <= range.end - range.start => wanted = first,
            _ => return Ok(None),
        }
    }
}

/// The header of the batch that `bytes` start with, if that is whole and sound.
#[inline]
pub fn check(bytes: &[u8]) -> Result<Header> {
    Header::peek(bytes)
        .filter(|header| bytes.get(..header.batch_bytes()).is_some_and(|batch| checksum(batch) == header.crc.get()))
        .ok_or_else(|| ErrorKind::Corrupt.because("a shuffle batch fails its checksum"))
}

/// Takes the first batch off `bytes`, and checks it.
#[inline]
pub fn take(bytes: &mut Bytes) -> Result<(Header, Bytes)> {
    let header = check(bytes)?;
    Ok((header, bytes.split_to(header.batch_bytes())))
}

/// Sums over a set of batches, in any order. Equal totals show that none is missing, repeated or swapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub records: u64,
    pub bytes: u64,
    pub digest: u64,
}

impl Totals {
    #[inline]
    pub fn add(&mut self, batch: &Header) {
        self.records += u64::from(batch.records.get());
        self.bytes += batch.record_bytes();
        self.digest = self.digest.wrapping_add(batch.fingerprint());
    }

    pub fn merge(&mut self, other: Self) {
        (self.records, self.bytes) = (self.records.wrapping_add(other.records), self.bytes.wrapping_add(other.bytes));
        self.digest = self.digest.wrapping_add(other.digest);
    }

    pub fn remove(&mut self, batch: &Header) {
        self.records = self.records.wrapping_sub(batch.records.get().into());
        self.bytes = self.bytes.wrapping_sub(batch.record_bytes());
        self.digest = self.digest.wrapping_sub(batch.fingerprint());
    }
}
