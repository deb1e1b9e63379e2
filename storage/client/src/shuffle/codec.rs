//! Compresses batches one by one, and leaves those alone that it would not shorten.

use bytes::Bytes;
use shardmill_base::batch::{self, HEADER_BYTES, Header};
use shardmill_base::limits::PAYLOAD_BYTES_MAX;
use shardmill_base::{Buffer, ErrorKind, Result};

const COMPRESSED_BYTES_MIN: usize = 128;
const ZSTD_LEVEL: i32 = 1;
const LZ4: u8 = 1;
const ZSTD: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    None,
    #[default]
    Lz4,
    Zstd,
}

/// `pieces` are whole batches that have their headers, and no checksums yet. Returns them with both.
pub fn compress(pieces: &[Bytes], compression: Compression) -> Result<Bytes> {
    let batches = || pieces.iter().flat_map(|piece| batch::bodies(piece));
    let longest = batches().map(|(_, records)| records.len()).max().unwrap_or(0);
    // A batch is compressed in its place, and may overrun that before it is known not to pay.
    let slack = 1 + lz4_flex::block::get_maximum_output_size(longest) - longest;
    let (mut output, mut length) = (Buffer::new(shardmill_base::buffer::total_length(pieces) + slack), 0);
    let mut zstd = (compression == Compression::Zstd).then(|| zstd::bulk::Compressor::new(ZSTD_LEVEL)).transpose()?;
    for (mut header, records) in batches() {
        let (codec, target) = output[length + HEADER_BYTES..].split_first_mut().expect("there is slack");
        let compressed;
        (*codec, compressed) = match &mut zstd {
            _ if records.len() < COMPRESSED_BYTES_MIN => (0, None),
            Some(zstd) => (ZSTD, zstd.compress_to_buffer(records, target).ok()),
            None => (LZ4, lz4_flex::block::compress_into(records, target).ok()),
        };
        match compressed.map(|bytes| 1 + bytes).filter(|&bytes| bytes < records.len()) {
            Some(bytes) => {
                (header.length, header.saved_bytes) = ((bytes as u32).into(), ((records.len() - bytes) as u32).into())
            }
            None => output[length + HEADER_BYTES..][..records.len()].copy_from_slice(records),
        }
        let end = length + header.batch_bytes();
        header.stamp(&mut output[std::mem::replace(&mut length, end)..end]);
    }
    output.truncate(length);
    Ok(output.freeze())
}

/// The records in a batch's checked body.
pub fn records(header: &Header, body: Bytes) -> Result<Bytes> {
    if header.saved_bytes == 0 {
        return Ok(body);
    }
    let mut records = vec![0; PAYLOAD_BYTES_MAX.min(header.record_bytes() as usize)];
    let length = match body.split_first() {
        Some((&LZ4, compressed)) => lz4_flex::block::decompress_into(compressed, &mut records).ok(),
        Some((&ZSTD, compressed)) => {
            ZSTD_CONTEXT.with_borrow_mut(|it| it.decompress_to_buffer(compressed, &mut records[..]).ok())
        }
        _ => return Err(ErrorKind::UnknownFormat.because("a shuffle batch uses a codec of a later release")),
    };
    match length == Some(header.record_bytes() as usize) {
        true => Ok(records.into()),
        false => Err(ErrorKind::Corrupt.because("a shuffle batch cannot be decompressed")),
    }
}

thread_local!(static ZSTD_CONTEXT: std::cell::RefCell<zstd::bulk::Decompressor<'static>> = <_>::default());
