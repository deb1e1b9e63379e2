//! Formats that are not text.

use super::{Boundaries, ReadFormat, WriteFormat};
use crate::bad_record;
use serde::{Serialize, de::DeserializeOwned};
use shardmill_base::{Result, check_version};
use std::{marker::PhantomData, num::NonZeroUsize};

const RECORD_FILE_VERSION: u8 = 1;

/// Records of this many bytes each, with nothing between them.
#[derive(Clone, Copy)]
pub struct FixedWidth(NonZeroUsize);

/// Any serde type, with a checksum on each record. It can be split anywhere, and files can be joined with `cat`.
pub struct RecordFile<T>(PhantomData<fn(T) -> T>);

impl FixedWidth {
    /// It panics if `bytes` is zero.
    pub const fn new(bytes: usize) -> Self {
        Self(NonZeroUsize::new(bytes).expect("a record has at least one byte"))
    }
}

impl<T> RecordFile<T> {
    #[expect(clippy::new_without_default, reason = "a format has one spelling")]
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

impl ReadFormat for FixedWidth {
    type Record = [u8];
    type State = ();

    #[inline]
    fn boundaries(&self) -> Boundaries {
        Boundaries::Fixed(self.0)
    }

    #[inline]
    fn parse<'a>(&self, record: &'a [u8], (): &'a mut ()) -> Result<&'a [u8]> {
        Ok(record)
    }
}

impl<T: AsRef<[u8]> + ?Sized> WriteFormat<T> for FixedWidth {
    #[inline]
    fn append(&self, record: &T, bytes: &mut Vec<u8>) -> Result<()> {
        let record = record.as_ref();
        if record.len() != self.0.get() {
            return Err(bad_record(format!(
                "a record of {} bytes cannot be written among those of {}",
                record.len(),
                self.0
            )));
        }
        bytes.extend_from_slice(record);
        Ok(())
    }
}

impl<T: DeserializeOwned + 'static> ReadFormat for RecordFile<T> {
    type Record = T;
    type State = (Vec<u8>, Option<T>);

    fn boundaries(&self) -> Boundaries {
        Boundaries::Byte(0)
    }

    fn parse<'a>(&self, frame: &'a [u8], (bytes, slot): &'a mut Self::State) -> Result<&'a T> {
        frame[..frame.len() - 1].clone_into(bytes);
        let parts = cobs::decode_in_place(bytes).ok().and_then(|length| bytes[..length].split_last_chunk());
        let checked = parts.filter(|(body, crc)| crc32fast::hash(body).to_le_bytes() == **crc);
        let Some(([version, record @ ..], _)) = checked else {
            return Err(bad_record(
                "the record fails its checksum: the file is damaged, cut short, or not a record file",
            ));
        };
        check_version("the record file", *version, RECORD_FILE_VERSION)?;
        Ok(slot.insert(rmp_serde::from_slice(record).map_err(bad_record)?))
    }
}

impl<T: Serialize + 'static> WriteFormat<T> for RecordFile<T> {
    fn append(&self, record: &T, bytes: &mut Vec<u8>) -> Result<()> {
        let start = bytes.len();
        bytes.push(RECORD_FILE_VERSION);
        rmp_serde::encode::write_named(bytes, record).map_err(bad_record)?;
        bytes.extend(crc32fast::hash(&bytes[start..]).to_le_bytes());
        let end = bytes.len();
        bytes.resize(end + cobs::max_encoding_length(end - start), 0);
        let (body, frame) = bytes[start..].split_at_mut(end - start);
        let length = cobs::encode(body, frame);
        bytes.truncate(end + length);
        bytes.drain(start..end);
        bytes.push(0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_record_keeps_opening_and_damage_is_noticed() {
        let (format, mut frame) = (RecordFile::<(u8, String)>::new(), Vec::new());
        format.append(&(0, "a\0".into()), &mut frame).unwrap();
        assert_eq!(frame, b"\x03\x01\x92\x03\xa2\x61\x05\x9e\xd5\x42\x77\x00");
        assert_eq!(*format.parse(&frame, &mut <_>::default()).unwrap(), (0, "a\0".into()));
        for at in 0..frame.len() - 1 {
            let mut damaged = frame.clone();
            damaged[at] ^= 0x10;
            assert!(format.parse(&damaged, &mut <_>::default()).is_err());
        }
    }
}
