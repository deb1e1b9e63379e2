//! The sender and the hops, written once above a small [`Runtime`] trait.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;

use rustix::fs::{FallocateFlags, fallocate};

use crate::packet::{self, BATCH_BYTES, BATCH_PAYLOAD_BYTES};

const HOPS: usize = 3;
/// As deep as fio's queue in the side-by-side run.
pub const WRITES_IN_FLIGHT: usize = 8;

/// What a hop needs from its runtime. Every transfer is one whole batch.
pub trait Runtime: 'static {
    /// One batch, aligned for O_DIRECT.
    type Buffer: AsRef<[u8]>;
    type Socket;
    type File;

    fn block_on(work: impl Future<Output = io::Result<()>>) -> io::Result<()>;
    fn spawn<T: 'static>(task: impl Future<Output = T> + 'static) -> impl Future<Output = T>;
    fn allocate() -> Self::Buffer;
    fn adopt(socket: TcpStream) -> io::Result<Self::Socket>;
    async fn receive(socket: &mut Self::Socket, buffer: Self::Buffer) -> io::Result<Self::Buffer>;
    async fn send(socket: &mut Self::Socket, buffer: Rc<Self::Buffer>) -> io::Result<()>;
    async fn open_direct(path: &Path) -> io::Result<Self::File>;
    async fn write(file: &Self::File, buffer: Rc<Self::Buffer>, position: u64) -> io::Result<()>;
    async fn sync_and_close(file: Self::File) -> io::Result<()>;
}

/// Makes three synced replicas of `input` in `directory`, and returns the input's size.
pub fn copy<R: Runtime>(input: &Path, directory: &Path) -> io::Result<u64> {
    let input = File::open(input)?;
    let input_bytes = input.metadata()?.len();
    if input_bytes == 0 {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "the input is empty"));
    }
    let batches = input_bytes.div_ceil(BATCH_PAYLOAD_BYTES);

    // Each thread reports before it closes its sockets, so the first error is the cause. Nobody waits for the others.
    let (report, outcomes) = mpsc::channel();
    let mut next = None;
    for index in (0..HOPS).rev() {
        let (to_hop, upstream) = connect()?;
        let downstream = next.replace(to_hop);
        let (replica, report) = (directory.join(format!("replica-{index}")), report.clone());
        thread::spawn(move || report.send(hop::<R>(&upstream, downstream.as_ref(), &replica, batches)));
    }
    let first = next.expect("a chain has hops");
    thread::spawn(move || report.send(send(input, input_bytes, &first)));
    outcomes.into_iter().collect::<io::Result<()>>()?;
    Ok(input_bytes)
}

/// Both ends of a new loopback connection.
fn connect() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    near.set_nodelay(true)?;
    Ok((near, listener.accept()?.0))
}

/// A plain blocking loop under both runtimes, as clients do not run on a node's runtime either.
fn send(mut input: File, input_bytes: u64, mut socket: &TcpStream) -> io::Result<()> {
    let mut batch = vec![0; BATCH_BYTES];
    for offset in (0..input_bytes).step_by(BATCH_PAYLOAD_BYTES as usize) {
        packet::frame(&mut input, offset, input_bytes, &mut batch)?;
        socket.write_all(&batch)?;
    }
    wait_for_acknowledgement(socket)
}

/// Acknowledges with one byte, once this replica and all those after it are synced.
fn hop<R: Runtime>(
    mut upstream: &TcpStream,
    downstream: Option<&TcpStream>,
    replica: &Path,
    batches: u64,
) -> io::Result<()> {
    // Writes that extend a file would go to kernel worker threads.
    fallocate(File::create_new(replica)?, FallocateFlags::empty(), 0, batches * BATCH_BYTES as u64)?;
    R::block_on(async {
        let from = R::adopt(upstream.try_clone()?)?;
        let to = downstream.map(|socket| R::adopt(socket.try_clone()?)).transpose()?;
        relay::<R>(from, to, R::open_direct(replica).await?, batches).await
    })?;
    downstream.map(wait_for_acknowledgement).transpose()?;
    upstream.write_all(&[1])
}

/// Receives, checks, writes and forwards each batch from one buffer, then syncs.
async fn relay<R: Runtime>(
    mut upstream: R::Socket,
    mut downstream: Option<R::Socket>,
    file: R::File,
    batches: u64,
) -> io::Result<()> {
    let file = Rc::new(file);
    let mut writes = VecDeque::new();
    for index in 0..batches {
        let buffer = if writes.len() < WRITES_IN_FLIGHT {
            R::allocate()
        } else {
            let written: io::Result<_> = writes.pop_front().expect("the queue is full").await;
            Rc::into_inner(written?).expect("the batch is both written and forwarded")
        };
        let batch = Rc::new(R::receive(&mut upstream, buffer).await?);
        packet::check((*batch).as_ref())?;
        writes.push_back(R::spawn({
            let (file, batch) = (file.clone(), batch.clone());
            async move { R::write(&file, batch.clone(), index * BATCH_BYTES as u64).await.map(|()| batch) }
        }));
        if let Some(downstream) = &mut downstream {
            R::send(downstream, batch).await?;
        }
    }
    for write in writes {
        write.await?;
    }
    R::sync_and_close(Rc::into_inner(file).expect("every write has ended")).await
}

fn wait_for_acknowledgement(mut socket: &TcpStream) -> io::Result<()> {
    // A runtime may have changed the mode through its clone of the socket.
    socket.set_nonblocking(false)?;
    socket.read_exact(&mut [0])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{on_glommio::Glommio, on_monoio::Monoio};

    fn every_replica_holds_the_input<R: Runtime>() {
        if let Err(error) = Monoio::block_on(async { Ok(()) }) {
            return eprintln!("skipped, as io_uring is blocked: {error}");
        }
        // Beside the test program, because the usual temporary directory may lack O_DIRECT.
        let directory = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let input = directory.path().join("input");
        let bytes: Vec<u8> = (0..(WRITES_IN_FLIGHT + 2) * BATCH_BYTES).map(|index| (index % 251) as u8).collect();
        fs::write(&input, &bytes).unwrap();

        copy::<R>(&input, directory.path()).unwrap();

        for index in 0..HOPS {
            let replica = fs::read(directory.path().join(format!("replica-{index}"))).unwrap();
            assert!(packet::unframe(&replica) == bytes, "replica {index} differs");
        }
    }

    #[test]
    fn every_replica_holds_the_input_on_glommio() {
        every_replica_holds_the_input::<Glommio>();
    }

    #[test]
    fn every_replica_holds_the_input_on_monoio() {
        every_replica_holds_the_input::<Monoio>();
    }
}
