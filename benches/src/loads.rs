//! The work of each benchmark, through the ordinary clients.

use crate::{Load, Measurement};
use futures::TryStreamExt;
use shardmill_base::limits::MIB;
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_client::shuffle::{Route, Shuffle, ShuffleReader, ShuffleWriter};
use shardmill_client::{BlockWriter, FileReader, WriteOptions};
use shardmill_rpc::wire;

const RECORD_BYTES: usize = 100;
const CHUNK_BYTES: usize = 4 * MIB / RECORD_BYTES * RECORD_BYTES;

fn random_chunk() -> Vec<u8> {
    let mut chunk = vec![0; CHUNK_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut chunk);
    chunk
}

/// The lengths of the pieces that `bytes` falls into.
fn pieces(bytes: u64) -> impl Iterator<Item = usize> {
    (0..bytes).step_by(CHUNK_BYTES).map(move |start| (bytes - start).min(CHUNK_BYTES as u64) as usize)
}

impl Load {
    fn count(&self, bytes_each: u64) -> Result<u64> {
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

    /// Each operation ends when `file_bytes` are synced on every replica.
    pub fn write(&self, file_bytes: u64, replicas: u8) -> Result<Measurement> {
        let (lease, chunk) = (self.wait(self.client.control().lease(None))?, random_chunk());
        self.measure("write", self.count(file_bytes)?, async |index| {
            let bytes = file_bytes.min(self.bytes - index * file_bytes);
            self.write_blocks(lease.token(), &chunk, bytes, replicas).await.map(|_| bytes)
        })
    }

    pub fn read(&self, read_bytes: u64) -> Result<Measurement> {
        let (lease, count) = (self.wait(self.client.control().lease(None))?, self.count(read_bytes)?);
        let mut part = self.wait(self.write_blocks(lease.token(), &random_chunk(), self.bytes, 1))?;
        // The control plane hears of unnamed blocks by heartbeat, so the places that they were written to are kept.
        for block in &mut part.blocks {
            block.grant = self
                .wait(self.client.control().call(wire::LocateBlock { name: block.name, length: block.length }))?
                .grant;
        }
        let file = FileReader::new(self.client.clone(), "the benchmark's file".into(), part.blocks);
        let mut starts: Vec<_> = (0..count).map(|index| index * read_bytes).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut starts);
        self.measure("read", count, async |index| {
            let start = starts[index as usize];
            file.read(start..start.saturating_add(read_bytes))
                .try_fold(0, async |bytes, piece| Ok(bytes + piece.len() as u64))
                .await
        })
    }

    /// The push phase, then the read phase.
    pub fn shuffle(&self, maps: u32, partitions: u32) -> Result<[Measurement; 2]> {
        let (control, chunk) = (self.client.control(), random_chunk());
        let (lease, nodes) = (self.wait(control.lease(None))?, self.wait(control.live_nodes())?);
        let name = wire::ShuffleName { owner: lease.token().0, number: 0, generation: 0 };
        let shuffle = self.wait(Shuffle::create(control, name, partitions, &nodes))?;
        let map_bytes = self.count(RECORD_BYTES as u64 * u64::from(maps))? * RECORD_BYTES as u64;
        let attempts: Vec<_> = (0..maps).map(|map| wire::MapAttempt { map, attempt: 0 }).collect();
        let push = self.measure("push", maps.into(), async |map| {
            let (mut writer, mut random) =
                (ShuffleWriter::new(shuffle.clone(), attempts[map as usize]), fastrand::Rng::with_seed(map));
            for length in pieces(map_bytes) {
                let route = |_| Route { partition: random.u32(..partitions), length: RECORD_BYTES as u32 };
                writer.write(&chunk[..length], &(0..length / RECORD_BYTES).map(route).collect::<Vec<_>>()).await?;
            }
            writer.commit().await.map(|()| map_bytes)
        })?;
        self.wait(shuffle.finalize(&attempts))?;
        let read = self.measure("read", partitions.into(), async |partition| {
            let (mut reader, mut bytes) =
                (ShuffleReader::new(shuffle.clone(), partition as u32..partition as u32 + 1, CHUNK_BYTES), 0);
            while let Some(batch) = reader.next().await? {
                bytes += batch.records.len() as u64;
            }
            Ok(bytes)
        })?;
        Ok([push, read])
    }
}
