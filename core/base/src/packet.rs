//! Packets: how a block's bytes are framed, on the wire and on disk alike.

use crate::limits::PACKET_BYTES;
use crate::{BlockId, Buffer, ErrorKind, Result};
use bytes::{Buf, Bytes};
pub use crc32fast::Hasher;
use std::ops::Range;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned, PartialEq)]
#[repr(C)]
pub struct Header {
    /// Covers the data, then the rest of the header. So one pass gives the data's own CRC too.
    crc: U32,
    length: U32,
    owner: U64,
    serial: U64,
    offset: U64,
}

pub const HEADER_BYTES: usize = size_of::<Header>();
/// The data in every packet but a block's last.
pub const DATA_BYTES: usize = PACKET_BYTES - HEADER_BYTES;

impl Header {
    /// The header for the data at `offset` of `block`, which may lie in several pieces.
    pub fn new(block: BlockId, offset: u64, data: &[impl AsRef<[u8]>]) -> Self {
        let mut crc = Hasher::new();
        data.iter().for_each(|piece| crc.update(piece.as_ref()));
        Self::of_hashed(block, offset, data.iter().map(|piece| piece.as_ref().len()).sum(), crc)
    }

    fn of_hashed(block: BlockId, offset: u64, length: usize, mut crc: Hasher) -> Self {
        let mut header = Self {
            crc: 0.into(),
            length: (length as u32).into(),
            owner: block.owner.0.into(),
            serial: block.serial.into(),
            offset: offset.into(),
        };
        crc.update(&header.as_bytes()[size_of::<U32>()..]);
        header.crc = crc.finalize().into();
        header
    }
}

/// The bytes that `length` bytes of data take as packets.
pub fn framed_length(length: u64) -> u64 {
    length + length.div_ceil(DATA_BYTES as u64) * HEADER_BYTES as u64
}

/// The data in `framed` bytes of packets.
pub fn data_length(framed: usize) -> usize {
    framed.saturating_sub(framed.div_ceil(PACKET_BYTES) * HEADER_BYTES)
}

/// Where byte `offset` of a block's data lies among its packets.
fn framed_position(offset: u64) -> u64 {
    offset + (offset / DATA_BYTES as u64 + 1) * HEADER_BYTES as u64
}

/// Where the packet that holds byte `offset` starts, in the block's data.
pub fn floor(offset: u64) -> u64 {
    offset - offset % DATA_BYTES as u64
}

/// Fills in the headers of `packets`, whose data is in place and starts at `offset` of `block`.
///
/// `running` is the CRC32 of the data before them, and takes theirs in.
pub fn stamp(packets: &mut [u8], block: BlockId, offset: u64, running: &mut Hasher) {
    for (packet, offset) in packets.chunks_mut(PACKET_BYTES).zip((offset..).step_by(DATA_BYTES)) {
        let ((header, data), mut crc) = (packet.split_at_mut(HEADER_BYTES), Hasher::new());
        crc.update(data);
        running.combine(&crc);
        header.copy_from_slice(Header::of_hashed(block, offset, data.len(), crc).as_bytes());
    }
}

/// The CRC32 of several pieces laid end to end, from each one's CRC32 and length.
pub fn joined_crc(pieces: impl IntoIterator<Item = (u32, u64)>) -> u32 {
    let mut whole = Hasher::new();
    pieces.into_iter().for_each(|(crc, length)| whole.combine(&Hasher::new_with_initial_len(crc, length)));
    whole.finalize()
}

/// Where the first of `packets` starts that is damaged, or is not the one at its place in `block`.
pub fn first_damage(packets: &[u8], block: BlockId, offset: u64) -> Option<u64> {
    let is_intact = |packet, offset| {
        Header::ref_from_prefix(packet)
            .is_ok_and(|(header, data)| !data.is_empty() && *header == Header::new(block, offset, &[data]))
    };
    let mut placed = packets.chunks(PACKET_BYTES).zip((offset..).step_by(DATA_BYTES));
    placed.find(|&(packet, offset)| !is_intact(packet, offset)).map(|(_, offset)| offset)
}

/// Checks that `packets` are intact and are the ones at `offset` of `block`.
pub fn verify(packets: &[u8], block: BlockId, offset: u64) -> Result<()> {
    first_damage(packets, block, offset).map_or(Ok(()), |offset| {
        Err(ErrorKind::Corrupt.because(format!("block {block} fails its checksum at byte {offset}")))
    })
}

/// The bytes `range` of a block's data, out of its `packets` from `offset` on.
pub fn data(packets: &Bytes, offset: u64, range: Range<u64>) -> impl Iterator<Item = Bytes> {
    let base = framed_length(offset);
    spans(range).map(move |span| packets.slice((span.start - base) as usize..(span.end - base) as usize))
}

/// Lays `data` out as packets, whose headers [`stamp`] then fills in.
pub fn lay_out(mut data: impl Buf) -> Buffer {
    let mut packets = Buffer::new(framed_length(data.remaining() as u64) as usize);
    packets.chunks_mut(PACKET_BYTES).for_each(|packet| data.copy_to_slice(&mut packet[HEADER_BYTES..]));
    packets
}

/// Where the bytes `range` of a block's data lie among its packets, one span per packet.
fn spans(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (floor(range.start)..range.end).step_by(DATA_BYTES).map(move |packet| {
        let (start, end) = (packet.max(range.start), range.end.min(packet + DATA_BYTES as u64));
        framed_position(start)..framed_position(start) + (end - start)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Token;

    const BLOCK: BlockId = BlockId { owner: Token(7), serial: 9 };

    fn framed(length: usize) -> (Vec<u8>, Vec<u8>) {
        let data: Vec<u8> = (0..length).map(|i| (i % 251) as u8).collect();
        let mut packets = lay_out(&data[..]);
        stamp(&mut packets, BLOCK, 0, &mut Hasher::new());
        (data, packets.to_vec())
    }

    #[test]
    fn packets_are_sound_and_give_the_data_back() {
        for length in [0, 1, DATA_BYTES - 1, DATA_BYTES, DATA_BYTES + 1, 3 * DATA_BYTES] {
            let (data, packets) = framed(length);
            assert_eq!(packets.len() as u64, framed_length(length as u64));
            assert_eq!(data_length(packets.len()), length);
            verify(&packets, BLOCK, 0).unwrap();
            let (mut stamped, mut crc) = (lay_out(&data[..]), Hasher::new());
            stamp(&mut stamped, BLOCK, 0, &mut crc);
            assert!(*stamped == packets && crc.finalize() == crc32fast::hash(&data));
            let tail = spans(length as u64 / 2..length as u64).flat_map(|s| &packets[s.start as usize..s.end as usize]);
            assert!(tail.eq(&data[length / 2..]));
        }
    }

    #[test]
    fn damaged_misplaced_and_short_packets_are_caught() {
        let (_, packets) = framed(DATA_BYTES + 100);
        for position in (0..HEADER_BYTES + 2).chain(PACKET_BYTES - 1..packets.len()) {
            let mut damaged = packets.clone();
            damaged[position] ^= 1;
            assert!(verify(&damaged, BLOCK, 0).is_err(), "byte {position}");
        }
        assert!(verify(&packets, BlockId { serial: 10, ..BLOCK }, 0).is_err());
        assert!(verify(&packets[PACKET_BYTES..], BLOCK, 0).is_err());
        assert!(verify(&packets[..packets.len() - 1], BLOCK, 0).is_err());
    }
}
