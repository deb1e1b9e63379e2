//! The work of each benchmark, through the ordinary clients.

use crate::{Load, Measurement};
use futures::TryStreamExt;
use shardmill_base::limits::MIB;
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_client::{BlockWriter, Client, ClusterFile, FileReader, Removal, WriteOptions};
use shardmill_rpc::wire;
use std::time::{Duration, Instant};
use std::{future::ready, sync::Arc};

pub(crate) const RECORD_BYTES: usize = 100;
const CHUNK_BYTES: usize = 4 * MIB / RECORD_BYTES * RECORD_BYTES;

pub(crate) fn random_chunk() -> Arc<[u8]> {
    let mut chunk = vec![0; CHUNK_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut chunk);
    chunk.into()
}

/// The lengths of the pieces that `bytes` falls into.
pub(crate) fn pieces(bytes: u64) -> impl Iterator<Item = usize> {
    (0..bytes).step_by(CHUNK_BYTES).map(move |start| (bytes - start).min(CHUNK_BYTES as u64) as usize)
}

impl Load {
    pub(crate) fn count(&self, bytes_each: u64) -> Result<u64> {
        let count = (self.bytes > 0 && bytes_each > 0).then(|| self.bytes.div_ceil(bytes_each));
        count.ok_or_else(|| ErrorKind::Invalid.because("sizes must be above zero"))
    }

    async fn write_blocks(&self, owner: Token, chunk: &[u8], bytes: u64, replicas: u8) -> Result<wire::Part> {
        let mut blocks = BlockWriter::new(self.client.clone(), owner, WriteOptions { replicas, ..<_>::default() })?;
        for length in pieces(bytes) {
            blocks.write(&chunk[..length]).await?;
        }
        blocks.finish().await
    }

    /// Each operation ends when `file_bytes` are synced on every replica. They are under a lease, and get no name.
    pub async fn write(&self, file_bytes: u64, replicas: u8) -> Result<Measurement> {
        let (lease, count) = (self.client.control().lease().await?, self.count(file_bytes)?);
        let (load, owner, chunk) = (self.clone(), lease.token(), random_chunk());
        let write = move |_, index| {
            let (load, chunk, bytes) = (load.clone(), chunk.clone(), file_bytes.min(load.bytes - index * file_bytes));
            async move { load.write_blocks(owner, &chunk, bytes, replicas).await.map(|_| bytes) }
        };
        self.measure("write", move |index| index >= count, write).await
    }

    /// Each operation ends when a file is synced on every replica, and its name is committed.
    ///
    /// Each client has its own connections to `cluster`, and its own session.
    pub async fn create(&self, cluster: &ClusterFile, file_bytes: u64, replicas: u8) -> Result<Measurement> {
        let (count, chunk) = (self.count(file_bytes)?, random_chunk());
        if file_bytes > CHUNK_BYTES as u64 {
            return Err(ErrorKind::Invalid.because("--file-size may be at most 4MB; `bench write` takes larger ones"));
        }
        let directory = format!("/bench-{:08x}", fastrand::u32(..));
        let clients: Arc<[_]> = (0..self.clients).map(|_| Client::connect(cluster)).collect();
        let (writers, prefix) = (clients.clone(), directory.clone());
        let create = move |client: usize, index| {
            let (client, path, chunk) = (writers[client].clone(), format!("{prefix}/{index}"), chunk.clone());
            let options = WriteOptions { replicas, ..<_>::default() };
            async move { client.write(&path, &chunk[..file_bytes as usize], options).await.map(|()| file_bytes) }
        };
        let measured = self.measure("create", move |index| index >= count, create).await;
        futures::future::join_all(clients.iter().map(|client| client.control().close())).await;
        let removed = self.client.remove(&directory, Removal { recursive: true, skip_trash: true }).await;
        measured.and_then(|measured| removed.map(|()| measured))
    }

    async fn unnamed_file(&self, owner: Token) -> Result<FileReader> {
        let mut part = self.write_blocks(owner, &random_chunk(), self.bytes, 1).await?;
        // The control plane hears of unnamed blocks by heartbeat, so the places that they were written to are kept.
        for block in &mut part.blocks {
            block.grant = self
                .client
                .control()
                .call(wire::LocateBlock { name: block.name, length: block.length, proof: None })
                .await?
                .grant;
        }
        Ok(FileReader::new(self.client.clone(), "the benchmark's file".into(), part.blocks))
    }

    /// Reads the file at `path`, or one of its own: once over, or again and again for `duration`.
    pub async fn read(&self, read_bytes: u64, path: Option<&str>, duration: Option<Duration>) -> Result<Measurement> {
        let lease = self.client.control().lease().await?;
        let file = match path {
            Some(path) => self.client.open(path).await?,
            None => self.unnamed_file(lease.token()).await?,
        };
        let count = Self { bytes: file.length(), ..self.clone() }.count(read_bytes)?;
        let mut starts: Vec<_> = (0..count).map(|index| index * read_bytes).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut starts);
        let read = move |_, index| {
            let start = starts[(index % count) as usize];
            file.read(start..start.saturating_add(read_bytes))
                .try_fold(0, |bytes, piece| ready(Ok(bytes + piece.len() as u64)))
        };
        let end = duration.map(|duration| Instant::now() + duration);
        self.measure("read", move |index| end.map_or(index >= count, |end| Instant::now() > end), read).await
    }
}
