//! How keys and values become bytes in a channel.

use serde::{Serialize, de::DeserializeOwned};
use shardmill_base::{Error, ErrorKind, Result};
use std::any::{TypeId, type_name};

/// A key or a value that can cross a channel: `[u8]`, `str`, or any type that serde can write and read.
///
/// `[u8]` and `str` are borrowed from the channel's buffers, and cost no allocation. Keys order as `derive(Ord)` would
/// have them, and cannot hold maps.
pub trait Record: 'static {
    /// Where a decoded record lives.
    type Slot: Default;

    fn encode<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]>;
    fn decode<'a>(bytes: &'a [u8], slot: &'a mut Self::Slot) -> Result<&'a Self>;

    /// Bytes that order as the keys do.
    #[inline]
    fn encode_key<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        self.encode(scratch)
    }

    #[inline]
    fn decode_key<'a>(bytes: &'a [u8], slot: &'a mut Self::Slot) -> Result<&'a Self> {
        Self::decode(bytes, slot)
    }
}

impl Record for [u8] {
    type Slot = ();

    #[inline]
    fn encode<'a>(&'a self, _: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        Ok(self)
    }

    #[inline]
    fn decode<'a>(bytes: &'a [u8], (): &'a mut ()) -> Result<&'a Self> {
        Ok(bytes)
    }
}

impl Record for str {
    type Slot = ();

    #[inline]
    fn encode<'a>(&'a self, _: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        Ok(self.as_bytes())
    }

    #[inline]
    fn decode<'a>(bytes: &'a [u8], (): &'a mut ()) -> Result<&'a Self> {
        Ok(as_text(bytes)?)
    }
}

/// Most records are short and ASCII, and for those the full check costs several times as much.
#[inline]
pub(crate) fn as_text(bytes: &[u8]) -> Result<&str, std::str::Utf8Error> {
    // SAFETY: ASCII is UTF-8.
    if bytes.is_ascii() { Ok(unsafe { str::from_utf8_unchecked(bytes) }) } else { str::from_utf8(bytes) }
}

#[cold]
fn unfit<T>(cause: impl std::fmt::Display) -> Error {
    ErrorKind::BadRecord.because(format!("a {} cannot cross a channel: {cause}", type_name::<T>()))
}

/// Values are MessagePack with their fields' names, so that serde's attributes mean what they do in JSON.
impl<T: Serialize + DeserializeOwned + 'static> Record for T {
    type Slot = Option<T>;

    #[inline]
    fn encode<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        scratch.clear();
        if TypeId::of::<T>() != TypeId::of::<()>() {
            rmp_serde::encode::write_named(scratch, self).map_err(unfit::<T>)?;
        }
        Ok(scratch)
    }

    #[inline]
    fn decode<'a>(bytes: &'a [u8], slot: &'a mut Option<T>) -> Result<&'a T> {
        const NIL: &[u8] = &[0xc0];
        Ok(slot.insert(rmp_serde::from_slice(if bytes.is_empty() { NIL } else { bytes }).map_err(unfit::<T>)?))
    }

    #[inline]
    fn encode_key<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        scratch.clear();
        self.serialize(&mut memcomparable::Serializer::new(&mut *scratch)).map_err(unfit::<T>)?;
        Ok(scratch)
    }

    #[inline]
    fn decode_key<'a>(bytes: &'a [u8], slot: &'a mut Option<T>) -> Result<&'a T> {
        Ok(slot.insert(memcomparable::from_slice(bytes).map_err(unfit::<T>)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    type Key = (i64, String, Option<u8>, Vec<bool>);

    proptest! {
        #![proptest_config(crate::operators::tests::seeded())]
        #[test]
        fn keys_keep_their_order_and_come_back(
            keys in prop::array::uniform2((-2..2i64, "[\0a-cé]{0,10}", any::<Option<u8>>(), any::<Vec<bool>>()))
        ) {
            let [a, b] = keys.each_ref().map(|key: &Key| key.encode_key(&mut Vec::new()).unwrap().to_vec());
            prop_assert_eq!(a.cmp(&b), keys[0].cmp(&keys[1]));
            prop_assert_eq!(Key::decode_key(&a, &mut None).unwrap().clone(), keys[0].clone());
        }
    }
}
