//! Direct reads, writes and syncs through io_uring.
//!
//! glommio's buffers cannot leave their shard, so each byte is copied once here.

use crate::DiskFile;
use crate::disk::Io;
use crate::system_disk::SystemFile;
use bytes::Bytes;
use glommio::io::{DmaFile, OpenOptions};
use shardmill_base::Buffer;
use shardmill_base::buffer::{gather, total_length};
use shardmill_base::limits::{MIB, SECTOR_BYTES};
use std::{io, ops::Range, path::Path};

pub(crate) const IN_FLIGHT_BYTES: usize = 12 * MIB;
/// glommio's buddy allocator loses part of this to its own books and to rounding.
pub(crate) const IO_MEMORY_BYTES: usize = IN_FLIGHT_BYTES + 4 * MIB;

pub(crate) struct UringFile {
    ring: DmaFile,
    /// The same file, for the rare calls that the kernel would hand to a thread anyway.
    plain: SystemFile,
}

impl UringFile {
    pub(crate) async fn open(path: &Path, plain: SystemFile) -> io::Result<Self> {
        Ok(Self { ring: OpenOptions::new().read(true).write(true).dma_open(path).await?, plain })
    }
}

impl DiskFile for UringFile {
    fn length(&self) -> Io<'_, u64> {
        self.plain.length()
    }

    fn read(&self, offset: u64, length: usize) -> Io<'_, Buffer> {
        Box::pin(async move {
            let padded = length.next_multiple_of(SECTOR_BYTES);
            let _permit = self.plain.in_flight.reserve(padded).await;
            let read = self.ring.read_at_aligned(offset, padded).await?;
            let mut buffer = Buffer::new(length);
            buffer.copy_from_slice(read.get(..length).ok_or(io::ErrorKind::UnexpectedEof)?);
            Ok(buffer)
        })
    }

    fn write(&self, offset: u64, pieces: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(async move {
            let padded = total_length(&pieces).next_multiple_of(SECTOR_BYTES);
            let _permit = self.plain.in_flight.reserve(padded).await;
            let mut aligned = self.ring.alloc_dma_buffer(padded);
            gather(&pieces, aligned.as_bytes_mut());
            drop(pieces);
            match self.ring.write_at(aligned, offset).await? {
                written if written == padded => Ok(()),
                _ => Err(io::ErrorKind::StorageFull.into()),
            }
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        Box::pin(async { Ok(self.ring.fdatasync().await?) })
    }

    fn allocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.plain.allocate(range)
    }

    fn deallocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.plain.deallocate(range)
    }
}
