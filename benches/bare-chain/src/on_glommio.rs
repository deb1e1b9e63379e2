//! A hop's IO on glommio.

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::path::Path;
use std::rc::Rc;

use futures::{AsyncReadExt, AsyncWriteExt};
use glommio::LocalExecutorBuilder;
use glommio::io::{DmaBuffer, DmaFile, OpenOptions};
use glommio::net::TcpStream;

use crate::chain::{Runtime, WRITES_IN_FLIGHT};
use crate::packet::BATCH_BYTES;

pub struct Glommio;

impl Runtime for Glommio {
    type Buffer = DmaBuffer;
    type Socket = TcpStream;
    type File = DmaFile;

    fn block_on(work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        // Its allocator needs room for its own books too.
        LocalExecutorBuilder::default().io_memory(2 * WRITES_IN_FLIGHT * BATCH_BYTES).make()?.run(work)
    }

    fn spawn<T: 'static>(task: impl Future<Output = T> + 'static) -> impl Future<Output = T> {
        glommio::spawn_local(task)
    }

    fn allocate() -> DmaBuffer {
        glommio::allocate_dma_buffer(BATCH_BYTES)
    }

    fn adopt(socket: std::net::TcpStream) -> io::Result<TcpStream> {
        // SAFETY: `into_raw_fd` gives up an open TCP socket, so the new stream is its only owner.
        Ok(unsafe { TcpStream::from_raw_fd(socket.into_raw_fd()) })
    }

    async fn receive(socket: &mut TcpStream, mut buffer: DmaBuffer) -> io::Result<DmaBuffer> {
        socket.read_exact(buffer.as_bytes_mut()).await?;
        Ok(buffer)
    }

    async fn send(socket: &mut TcpStream, buffer: Rc<DmaBuffer>) -> io::Result<()> {
        socket.write_all(buffer.as_bytes()).await
    }

    async fn open_direct(path: &Path) -> io::Result<DmaFile> {
        Ok(OpenOptions::new().write(true).dma_open(path).await?)
    }

    async fn write(file: &DmaFile, buffer: Rc<DmaBuffer>, position: u64) -> io::Result<()> {
        match file.write_rc_at(buffer, position).await? {
            BATCH_BYTES => Ok(()),
            written => Err(io::Error::other(format!("the disk took only {written} bytes of a batch"))),
        }
    }

    async fn sync_and_close(file: DmaFile) -> io::Result<()> {
        file.fdatasync().await?;
        Ok(file.close().await?)
    }
}
