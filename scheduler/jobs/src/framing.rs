//! How the records in a shuffle's batch are told apart.

use shardmill_base::limits::RECORD_BYTES_MAX;

/// A length below this takes one byte. Any other takes this byte and four more.
const LONG: u8 = u8::MAX;

const _: () = assert!(RECORD_BYTES_MAX < u32::MAX as usize);

pub trait Framing: 'static {
    /// Of the record that `records` start with.
    fn length(records: &[u8]) -> usize;
    fn key(record: &[u8]) -> &[u8];

    #[inline]
    fn split(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || if records.is_empty() { None } else { records.split_off(..Self::length(records)) })
    }
}

/// Lines with their newlines. The key is the text.
pub struct LineFraming;

/// The key's length, the value's length, the key and the value.
pub struct PairFraming;

impl Framing for LineFraming {
    #[inline]
    fn length(records: &[u8]) -> usize {
        memchr::memchr(b'\n', records).expect("batches hold whole lines") + 1
    }

    #[inline]
    fn key(record: &[u8]) -> &[u8] {
        &record[..record.len() - 1]
    }

    #[inline]
    fn split(records: &[u8]) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', records).map(move |end| &records[std::mem::replace(&mut start, end + 1)..=end])
    }
}

#[inline]
fn take_length(bytes: &mut &[u8]) -> usize {
    match *bytes.split_off_first().expect("batches hold whole records") {
        LONG => bytes::Buf::get_u32_le(bytes) as usize,
        short => short.into(),
    }
}

impl PairFraming {
    #[inline]
    pub fn parts(mut record: &[u8]) -> (&[u8], &[u8]) {
        let [key, value] = [take_length(&mut record), take_length(&mut record)];
        record[..key + value].split_at(key)
    }

    #[inline]
    pub(crate) fn framed_length(key: &[u8], value: &[u8]) -> usize {
        [key, value].iter().map(|part| part.len() + if part.len() < LONG.into() { 1 } else { 5 }).sum()
    }

    /// `place` has the framed length.
    #[inline]
    pub(crate) fn write(key: &[u8], value: &[u8], mut place: &mut [u8]) {
        let mut put =
            |bytes: &[u8]| place.split_off_mut(..bytes.len()).expect("it was measured").copy_from_slice(bytes);
        for length in [key.len(), value.len()] {
            if length < LONG.into() {
                put(&[length as u8]);
            } else {
                put(&[LONG]);
                put(&(length as u32).to_le_bytes());
            }
        }
        put(key);
        put(value);
    }

    pub(crate) fn append(key: &[u8], value: &[u8], records: &mut Vec<u8>) {
        let start = records.len();
        records.resize(start + Self::framed_length(key, value), 0);
        Self::write(key, value, &mut records[start..]);
    }
}

impl Framing for PairFraming {
    #[inline]
    fn length(records: &[u8]) -> usize {
        let mut rest = records;
        take_length(&mut rest) + take_length(&mut rest) + (records.len() - rest.len())
    }

    #[inline]
    fn key(record: &[u8]) -> &[u8] {
        Self::parts(record).0
    }
}
