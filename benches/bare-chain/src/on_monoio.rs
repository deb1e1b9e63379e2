//! A hop's IO on monoio, which has no aligned buffer of its own.

use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::rc::Rc;

use monoio::buf::{IoBuf, IoBufMut};
use monoio::fs::{File, OpenOptions};
use monoio::io::{AsyncReadRentExt, AsyncWriteRentExt};
use monoio::net::TcpStream;
use monoio::{IoUringDriver, RuntimeBuilder};
use rustix::fs::OFlags;
use shardmill_base::Buffer;

use crate::chain::Runtime;
use crate::packet::BATCH_BYTES;

pub struct Monoio;

impl Runtime for Monoio {
    type Buffer = AlignedBatch;
    type Socket = TcpStream;
    type File = File;

    fn block_on(work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        RuntimeBuilder::<IoUringDriver>::new().build()?.block_on(work)
    }

    fn spawn<T: 'static>(task: impl Future<Output = T> + 'static) -> impl Future<Output = T> {
        monoio::spawn(task)
    }

    fn allocate() -> AlignedBatch {
        AlignedBatch(Buffer::new(BATCH_BYTES))
    }

    fn adopt(socket: std::net::TcpStream) -> io::Result<TcpStream> {
        TcpStream::from_std(socket)
    }

    async fn receive(socket: &mut TcpStream, buffer: AlignedBatch) -> io::Result<AlignedBatch> {
        let (outcome, buffer) = socket.read_exact(buffer).await;
        outcome.map(|_| buffer)
    }

    async fn send(socket: &mut TcpStream, buffer: Rc<AlignedBatch>) -> io::Result<()> {
        socket.write_all(buffer).await.0.map(drop)
    }

    async fn open_direct(path: &Path) -> io::Result<File> {
        OpenOptions::new().write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(path).await
    }

    async fn write(file: &File, buffer: Rc<AlignedBatch>, position: u64) -> io::Result<()> {
        file.write_all_at(buffer, position).await.0
    }

    async fn sync_and_close(file: File) -> io::Result<()> {
        file.sync_data().await?;
        file.close().await
    }
}

/// One batch, on huge pages as glommio's are.
pub struct AlignedBatch(Buffer);

impl AsRef<[u8]> for AlignedBatch {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: the bytes are initialized and in a mapping of their own, so they stay put when we move.
unsafe impl IoBuf for AlignedBatch {
    fn read_ptr(&self) -> *const u8 {
        self.as_ref().as_ptr()
    }

    fn bytes_init(&self) -> usize {
        BATCH_BYTES
    }
}

// SAFETY: as for `IoBuf`, and the buffer is `BATCH_BYTES` long.
unsafe impl IoBufMut for AlignedBatch {
    fn write_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    fn bytes_total(&mut self) -> usize {
        BATCH_BYTES
    }

    // SAFETY: every byte is initialized from the start, so there is nothing to record.
    unsafe fn set_init(&mut self, _length: usize) {}
}
