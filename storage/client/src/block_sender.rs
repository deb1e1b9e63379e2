//! Sends one block's packets down a chain. If the chain breaks, it seals the block and goes on in a new one.

use crate::{Client, WriteOptions};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use shardmill_base::limits::{BLOCK_IDLE_MAX, SEND_DATA_BYTES, SMALL_BLOCK_BYTES_MAX};
use shardmill_base::packet::{self, DATA_BYTES, Hasher};
use shardmill_base::{Alignment, BlockId, Buffer, Error, ErrorKind, Result, Token};
use shardmill_chain::Route;
use shardmill_rpc::wire;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

/// How long a writer waits for enough nodes to come back.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a client stays away from a node that it could not reach, and from one that refused it.
const AVOID_UNREACHABLE: Duration = Duration::from_secs(1);
const AVOID_REFUSING: Duration = Duration::from_secs(20);
/// A node that finds packets damaged gets them again this often, before it is itself suspected.
const RESENDS_MAX: usize = 2;
/// A block that gains nothing for this long fails, however many chains are on offer.
const TROUBLE_MAX: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How often the control plane is asked whether the chain's nodes keep up. It knows sooner than a deadline tells.
const CHAIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What all the blocks of one writer share.
pub(crate) struct Target {
    pub client: Client,
    pub owner: Token,
    pub options: WriteOptions,
    /// The file that they are for, whose quota is checked with each.
    pub destination: Option<Box<wire::Destination>>,
}

/// Packets that may have to be sent again.
struct Sent {
    offset: u64,
    packets: Bytes,
    /// Of the block's data before them.
    crc: Hasher,
}

impl Sent {
    fn end(&self) -> u64 {
        self.offset + packet::data_length(self.packets.len()) as u64
    }
}

pub(crate) struct BlockSender {
    target: Arc<Target>,
    /// `None` once the writer has queued its last.
    queued: Option<mpsc::Receiver<Buffer>>,
    /// What goes before anything queued.
    first: Option<Buffer>,
    /// Data that a sealed block left over, and that which has come since. It is framed anew.
    left_over: VecDeque<u8>,
    /// On the current chain, past where the block could be sealed.
    unsealed: VecDeque<Sent>,
    /// The file's bytes before the current block.
    position: u64,
}

impl BlockSender {
    pub fn new(target: Arc<Target>, queued: mpsc::Receiver<Buffer>, position: u64) -> Self {
        Self {
            target,
            queued: Some(queued),
            first: None,
            left_over: VecDeque::new(),
            unsealed: VecDeque::new(),
            position,
        }
    }

    pub fn of_one(target: Arc<Target>, packets: Buffer) -> Self {
        Self {
            target,
            queued: None,
            first: Some(packets),
            left_over: VecDeque::new(),
            unsealed: VecDeque::new(),
            position: 0,
        }
    }

    /// Sends everything that is queued, at most `capacity` bytes. It makes one block, unless a chain breaks or idles.
    pub async fn run(mut self, mut capacity: u64) -> Result<Vec<wire::Block>> {
        let (mut blocks, mut trouble, mut resends) = (Vec::new(), None, 0);
        while let Some(first) = self.next().await {
            let (target, length) = (self.target.clone(), packet::data_length(first.len()) as u64);
            self.first = Some(first);
            let mut block = self.allocate(capacity, length, trouble.as_ref()).await?;
            let (id, nodes) = (BlockId::from(block.name), block.places.iter().map(|place| place.node).collect());
            let sent = tokio::select! {
                biased;
                sent = self.send(&mut block, capacity) => sent,
                fault = weak_link(&target.client, nodes) => Err(fault),
            };
            self.take_back(id, block.length)?;
            if block.length > 0 {
                (capacity, self.position, trouble) = (capacity - block.length, self.position + block.length, None);
                blocks.push(wire::Block { grant: None, ..block });
            }
            let Err(fault) = sent else {
                // What an idle block left is part of a record, and waits for the rest.
                self.take_in().await;
                continue;
            };
            let since = trouble.map_or_else(Instant::now, |(since, _)| since);
            let Some(node) = fault.node.filter(|_| since.elapsed() < TROUBLE_MAX) else { return Err(fault) };
            tracing::info!(block = %id, %fault, "the chain broke, so the block is sealed");
            match fault.kind {
                ErrorKind::Corrupt if resends < RESENDS_MAX => resends += 1,
                ErrorKind::Unreachable | ErrorKind::TooFewNodes => target.client.nodes.avoid(node.0, AVOID_UNREACHABLE),
                _ => target.client.nodes.avoid(node.0, AVOID_REFUSING),
            }
            trouble = Some((since, fault));
        }
        Ok(blocks)
    }

    /// The next packets to send, with their headers yet to be filled in. Nothing is lost if it is cancelled.
    async fn next(&mut self) -> Option<Buffer> {
        if self.first.is_none() && self.left_over.is_empty() {
            self.first = self.receive().await;
        }
        while self.first.is_none() && self.left_over.len() < SEND_DATA_BYTES && self.queued.is_some() {
            self.take_in().await;
        }
        let length = self.left_over.len().min(SEND_DATA_BYTES);
        self.first
            .take()
            .or_else(|| (length > 0).then(|| packet::lay_out(bytes::Buf::take(&mut self.left_over, length))))
    }

    async fn receive(&mut self) -> Option<Buffer> {
        let packets = self.queued.as_mut()?.recv().await;
        self.queued.take_if(|_| packets.is_none());
        packets
    }

    /// If data is left over, waits for more and puts it behind that.
    async fn take_in(&mut self) {
        if !self.left_over.is_empty()
            && let Some(packets) = self.receive().await
        {
            let (length, packets) = (packet::data_length(packets.len()) as u64, packets.freeze());
            packet::data(&packets, 0, 0..length).for_each(|piece| self.left_over.extend(&piece[..]));
        }
    }

    /// Puts what was sent past the sealed `length` in front of all that has yet to be.
    fn take_back(&mut self, block: BlockId, length: u64) -> Result<()> {
        if self.unsealed.is_empty() {
            return Ok(());
        }
        let mut data = VecDeque::new();
        for sent in self.unsealed.drain(..) {
            // They get new checksums, which must not cover up damage since the first.
            packet::verify(&sent.packets, block, sent.offset)?;
            packet::data(&sent.packets, sent.offset, length.max(sent.offset)..sent.end())
                .for_each(|it| data.extend(&it[..]));
        }
        data.append(&mut self.left_over);
        self.left_over = data;
        Ok(())
    }

    async fn allocate(
        &self,
        capacity: u64,
        first_bytes: u64,
        trouble: Option<&(Instant, Error)>,
    ) -> Result<wire::Block> {
        let Target { client, owner, options: WriteOptions { replicas, elsewhere, .. }, destination } = &*self.target;
        let since = trouble.map_or_else(Instant::now, |(since, _)| *since);
        let check = destination
            .clone()
            .map(|destination| Box::new(wire::CheckDestination { destination, bytes: self.position + first_bytes }));
        loop {
            let (avoid, check) = (client.nodes.avoided(), check.clone());
            let has_tried_all = avoid.is_empty();
            let request = wire::AllocateBlock {
                owner: owner.0,
                replicas: *replicas,
                bytes: capacity,
                elsewhere: *elsewhere,
                avoid,
                check,
                is_lot: false,
            };
            let too_few_nodes = match client.control.call(request).await {
                Err(error) if error.kind == ErrorKind::TooFewNodes => error,
                allocated => return allocated,
            };
            // A node that is down may only be restarting. One that refused would refuse again.
            match trouble.map(|(_, fault)| fault) {
                Some(fault) if fault.kind == ErrorKind::NoSpace => return Err(with_trash(client, fault.clone()).await),
                Some(fault) if !matches!(fault.kind, ErrorKind::Unreachable | ErrorKind::TooFewNodes) => {
                    return Err(fault.clone());
                }
                _ if has_tried_all && since.elapsed() > PATIENCE => return Err(too_few_nodes),
                _ => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
            client.nodes.avoid_none();
        }
    }

    /// Stamps packets as the block's next, and keeps them until the block is sealed past them.
    fn stamp(&mut self, mut packets: Buffer, block: BlockId, offset: u64, crc: &mut Hasher) -> &Sent {
        let before = crc.clone();
        packet::stamp(&mut packets, block, offset, crc);
        self.unsealed.push_back(Sent { offset, packets: packets.freeze(), crc: before });
        self.unsealed.back().expect("just pushed")
    }

    /// Takes `block` as far into the `synced` bytes as whole records go, and lets go of the packets before that.
    fn seal(&mut self, block: &mut wire::Block, synced: u64, alignment: Alignment, crc: &Hasher) {
        let candidates = self.unsealed.iter().enumerate().rev().filter(|(_, sent)| sent.end() <= synced);
        let mut ends = candidates.filter_map(|(index, sent)| {
            let pieces: Vec<_> = packet::data(&sent.packets, sent.offset, sent.offset..sent.end()).collect();
            let start = |piece: usize| sent.offset + (piece * DATA_BYTES) as u64;
            let (last, length) =
                (0..pieces.len()).rev().find_map(|it| Some((it, alignment.last_end(&pieces[it], start(it))?)))?;
            if start(last) + length as u64 == sent.end() {
                return Some((sent.end(), self.unsealed.get(index + 1).map_or(crc, |next| &next.crc).clone()));
            }
            let mut crc = sent.crc.clone();
            pieces[..last]
                .iter()
                .map(|piece| &piece[..])
                .chain([&pieces[last][..length]])
                .for_each(|piece| crc.update(piece));
            Some((start(last) + length as u64, crc))
        });
        if let Some((length, crc)) = ends.next() {
            (block.length, block.crc) = (length, crc.finalize());
            self.unsealed.retain(|sent| sent.end() > length);
        }
    }

    /// Keeps `block` at a length that the whole chain has synced, and at which it may end.
    async fn send(&mut self, block: &mut wire::Block, capacity: u64) -> Result<()> {
        let (target, id, mut crc) = (self.target.clone(), BlockId::from(block.name), Hasher::new());
        let route = Route { network: target.client.control.network(), places: &block.places };
        let is_whole = |first: &mut Buffer| packet::data_length(first.len()) as u64 == capacity;
        if let Some(packet) = self.first.take_if(|first| is_whole(first) && capacity <= SMALL_BLOCK_BYTES_MAX as u64) {
            let (packet, grant) =
                (self.stamp(packet, id, 0, &mut crc).packets.to_vec(), block.grant.clone().unwrap_or_default());
            route.store(vec![wire::SmallBlock { name: block.name, packet, grant }]).await?;
            self.seal(block, capacity, Alignment::None, &crc);
            return Ok(());
        }
        let (chain, window) =
            (route.open(block.name, block.grant.as_deref(), capacity).await?, target.options.window());
        // Each gives the length that it proves synced.
        let mut acknowledgements = VecDeque::<BoxFuture<'static, Result<u64>>>::new();
        let (mut sent, mut sync_asked, mut synced, mut idle_left) = (0, 0, 0, BLOCK_IDLE_MAX);
        loop {
            let (began, next) = (Instant::now(), tokio::time::timeout(idle_left, self.next()).await);
            idle_left = idle_left.saturating_sub(began.elapsed());
            let (is_last, is_idle) = (matches!(next, Ok(None)), next.is_err());
            if let Ok(Some(packets)) = next {
                let stamped = self.stamp(packets, id, sent, &mut crc);
                let (packets, end) = (stamped.packets.clone(), stamped.end());
                acknowledgements.push_back(chain.send(sent, packets).await.map_ok(|()| 0).boxed());
                sent = end;
            }
            let has_ended = is_last || is_idle;
            if sent - sync_asked >= if has_ended { 1 } else { window / 2 } {
                acknowledgements.push_back(chain.sync(sent).await.map_ok(move |()| sent).boxed());
                sync_asked = sent;
            }
            while sent - synced > if has_ended { 0 } else { window } {
                if let length @ 1.. = acknowledgements.pop_front().expect("a sync is pending").await? {
                    synced = length;
                    self.seal(block, synced, target.options.alignment, &crc);
                }
            }
            if is_last {
                // The writer ends a block only with a record, though a file's last may lack its terminator.
                self.seal(block, sent, Alignment::None, &crc);
            }
            if has_ended {
                return Ok(());
            }
        }
    }
}

/// Ends when the control plane says that one of `nodes` should be given up.
pub(crate) async fn weak_link(client: &Client, nodes: Vec<u64>) -> Error {
    loop {
        tokio::time::sleep(CHAIN_CHECK_INTERVAL).await;
        if let Err(fault @ Error { node: Some(_), .. }) =
            client.control.call(wire::CheckChain { nodes: nodes.clone() }).await
        {
            return fault;
        }
    }
}

async fn with_trash(client: &Client, mut full: Error) -> Error {
    if let Ok(wire::Status { trash_bytes: bytes @ 1.., .. }) = client.control.call(wire::GetStatus {}).await {
        full.message +=
            &format!("; the trash holds {}, which `shardmill fs trash empty` frees", bytesize::ByteSize(bytes));
    }
    full
}
