//! Reads a file's blocks: ahead of need, checking every packet, and asking another replica when one fails or lags.

use crate::Client;
use bytes::Bytes;
use futures::stream::FuturesUnordered;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use shardmill_base::limits::{MIB, SEND_BYTES, SEND_DATA_BYTES};
use shardmill_base::packet::{self, DATA_BYTES};
use shardmill_base::{BlockId, Error, ErrorKind, Result};
use shardmill_rpc::{Call, wire};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

const READ_DATA_BYTES: u64 = SEND_DATA_BYTES as u64;
const READ_AHEAD_BYTES_DEFAULT: usize = 16 * MIB;
/// How long a reader waits for a node that may only be restarting.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// An open file. Clones share what has been learnt of its replicas.
#[derive(Clone)]
pub struct FileReader {
    file: Arc<OpenFile>,
    reads_ahead: usize,
}

struct OpenFile {
    client: Client,
    name: String,
    blocks: Vec<tokio::sync::Mutex<wire::Block>>,
    /// Where each block starts, and then the file's length.
    starts: Vec<u64>,
    /// All of a small file, for the next read that wants just that.
    prefetched: Mutex<Option<JoinHandle<Result<Vec<Bytes>>>>>,
}

impl FileReader {
    /// How many files ahead it pays to [`Self::prefetch`].
    pub const PREFETCH_FILES: usize = 32;

    /// Reads `blocks` as one file, called `name` in errors. Those that have no places are looked up when first read.
    pub fn new(client: Client, name: String, blocks: Vec<wire::Block>) -> Self {
        let mut starts = vec![0];
        blocks.iter().for_each(|block| starts.push(starts[starts.len() - 1] + block.length));
        let blocks = blocks.into_iter().map(Into::into).collect();
        let file = Arc::new(OpenFile { client, name, blocks, starts, prefetched: Mutex::default() });
        Self { file, reads_ahead: READ_AHEAD_BYTES_DEFAULT / SEND_BYTES }
    }

    /// Reads a file that has been listed with its blocks.
    pub fn of_entry(client: Client, entry: wire::Entry) -> Result<Self> {
        if entry.is_directory {
            return Err(ErrorKind::Other.because(format!("{}: it is a directory", entry.path)));
        }
        Ok(Self::new(client, entry.path, entry.blocks))
    }

    /// Lowers the memory that each read holds.
    pub fn read_ahead_at_most(self, bytes: usize) -> Self {
        Self { reads_ahead: (bytes / SEND_BYTES).clamp(1, self.reads_ahead), ..self }
    }

    pub fn length(&self) -> u64 {
        self.file.starts[self.file.blocks.len()]
    }

    /// Starts to read the file if it is one packet, so that a caller with many need not wait for each in turn.
    pub fn prefetch(&self) {
        if self.file.blocks.len() == 1 && self.length() <= DATA_BYTES as u64 {
            let read = self.file.clone().fetch(0, 0..self.length());
            *self.file.prefetched.lock().unwrap() = Some(self.runtime().spawn(read));
        }
    }

    /// The bytes of `range` that the file has, in order.
    pub fn read(&self, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        let (file, mut position, end) = (self.file.clone(), range.start, range.end.min(self.length()));
        let reads = std::iter::from_fn(move || {
            (position < end).then(|| {
                let block = file.starts.partition_point(|&start| start <= position) - 1;
                let (base, from) = (file.starts[block], position - file.starts[block]);
                position = end.min(file.starts[block + 1]).min(base + packet::floor(from) + READ_DATA_BYTES);
                file.clone().read(block, from..position - base)
            })
        });
        stream::iter(reads)
            .buffered(self.reads_ahead)
            .map_ok(|pieces| stream::iter(pieces).map(Ok))
            .try_flatten()
            .boxed()
    }

    /// The bytes of `range` that the file has, in one piece.
    pub async fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.read(range).try_collect::<Vec<_>>().await?.concat())
    }

    pub(crate) fn runtime(&self) -> &tokio::runtime::Handle {
        self.file.client.control.runtime()
    }

    /// Like [`Self::read`], for threads outside the runtime.
    pub fn read_blocking(&self, range: Range<u64>) -> impl Iterator<Item = Result<Bytes>> + Send + use<> {
        let (mut pieces, runtime) = (self.read(range), self.runtime().clone());
        std::iter::from_fn(move || runtime.block_on(pieces.next()))
    }
}

impl OpenFile {
    async fn read(self: Arc<Self>, index: usize, range: Range<u64>) -> Result<Vec<Bytes>> {
        let prefetched = self.prefetched.lock().unwrap().take().filter(|_| range == (0..self.starts[1]));
        match prefetched {
            Some(read) => read.await.map_err(std::io::Error::from)?,
            None => self.fetch(index, range).await,
        }
    }

    async fn fetch(self: Arc<Self>, index: usize, range: Range<u64>) -> Result<Vec<Bytes>> {
        let (started, mut stale) = (Instant::now(), None);
        loop {
            let block = self.locate(index, stale.as_ref()).await?;
            let faults = match self.read_any(&block, &range).await {
                Ok(pieces) => return Ok(pieces),
                Err(faults) => faults,
            };
            let may_return = faults.is_empty() || faults.iter().any(|fault| fault.kind == ErrorKind::Unreachable);
            if stale.replace(block.clone()).is_some() {
                if !may_return || started.elapsed() > PATIENCE {
                    return Err(self.unreadable(block.name.into(), &faults));
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Asks the replicas in turn, without giving up on those that are only slow. The first good answer serves.
    async fn read_any(&self, block: &wire::Block, range: &Range<u64>) -> Result<Vec<Bytes>, Vec<Error>> {
        let (nodes, mut places) = (&self.client.nodes, Vec::from_iter(&block.places));
        let sound = places.len().min(block.copies.into());
        places[..sound].sort_by_key(|place| nodes.reads_badly(place.node));
        let ask = async |place| (Instant::now(), self.read_replica(block, place, range).await, place);
        let (mut untried, mut asked, mut faults) = (places.into_iter(), FuturesUnordered::new(), Vec::new());
        loop {
            let latest = untried.next();
            asked.extend(latest.map(ask));
            let answer = match latest.filter(|_| untried.len() > 0) {
                None => asked.next().await,
                Some(latest) => match tokio::time::timeout(nodes.hedge_delay(), asked.next()).await {
                    Ok(answer) => answer,
                    Err(_) => {
                        nodes.read_badly(latest.node);
                        continue;
                    }
                },
            };
            match answer.ok_or_else(|| std::mem::take(&mut faults))? {
                (began, Ok(pieces), _) => {
                    nodes.read_took(began.elapsed());
                    return Ok(pieces);
                }
                (_, Err(fault), place) => {
                    tracing::info!(file = self.name, node = place.address, %fault, "a replica failed a read");
                    nodes.read_badly(place.node);
                    faults.push(fault.blame(shardmill_base::NodeId(place.node)));
                }
            }
        }
    }

    /// The block with its places. They are asked for again if they are still the `stale` ones.
    async fn locate(&self, index: usize, stale: Option<&wire::Block>) -> Result<wire::Block> {
        let mut block = self.blocks[index].lock().await;
        if block.grant.is_none() || stale == Some(&*block) {
            let locate = wire::LocateBlock { name: block.name, length: block.length, proof: block.grant.clone() };
            let located = self.client.control.call(locate).await;
            *block = shardmill_base::Context::context(located, || &self.name)?;
        }
        Ok(block.clone())
    }

    async fn read_replica(&self, block: &wire::Block, place: &wire::Place, range: &Range<u64>) -> Result<Vec<Bytes>> {
        let offset = packet::floor(range.start);
        let read = wire::ReadPackets { name: block.name, offset, length: (range.end - offset) as u32 };
        let call = Call::from(read).grant(block.grant.clone());
        let packets =
            self.client.control.network().shard(place).exchange(call).await?.payload.pop().unwrap_or_default();
        packet::verify(&packets, block.name.into(), offset)?;
        if offset + (packet::data_length(packets.len()) as u64) < range.end {
            return Err(ErrorKind::Corrupt.because(format!("{} sent too few packets", place.address)));
        }
        Ok(packet::data(&packets, offset, range.clone()).collect())
    }

    fn unreadable(&self, block: BlockId, faults: &[Error]) -> Error {
        let is_gone = |fault: &&Error| matches!(fault.kind, ErrorKind::Corrupt | ErrorKind::NotFound);
        let kind = faults.iter().find(|fault| !is_gone(fault)).map_or(ErrorKind::DataLost, |fault| fault.kind);
        let causes: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
        let causes = if causes.is_empty() { "no running node has it".into() } else { causes.join("; ") };
        let error = kind.because(format!(
            "{}: no replica of block {block} can be read ({causes}); see `shardmill fs check`",
            self.name
        ));
        Error { node: faults.iter().find_map(|fault| fault.node), ..error }
    }
}
