//! Sends one block's packets down a chain. If the chain breaks, it seals the block and goes on in a new one.

use crate::Client;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use shardmill_base::{BlockId, Buffer, Error, ErrorKind, Result, Token, packet};
use shardmill_chain::Chain;
use shardmill_rpc::wire;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

/// How long a writer waits for enough nodes to come back.
const PATIENCE: Duration = Duration::from_secs(10);
/// A block ends once it has waited this long in all for bytes, so that a slow writer does not keep the nodes' memory.
const IDLE_MAX: Duration = Duration::from_secs(5);
/// How long a writer stays away from a node that it could not reach, and from one that refused it.
const AVOID_UNREACHABLE: Duration = Duration::from_secs(1);
const AVOID_REFUSING: Duration = Duration::from_secs(60);
/// A block that gains nothing for this long fails, however many chains are on offer.
const TROUBLE_MAX: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// What all the blocks of one writer share.
pub(crate) struct Route {
    pub client: Client,
    pub owner: Token,
    pub replicas: u8,
    /// The most bytes of one block that the whole chain has not yet synced.
    pub window: u64,
    /// The nodes that have failed this writer, and until when.
    pub avoid: Mutex<HashMap<u64, Instant>>,
}

pub(crate) struct BlockSender {
    route: Arc<Route>,
    queued: mpsc::Receiver<Buffer>,
    /// What goes before anything queued: mostly what a broken chain left unsynced.
    resend: VecDeque<Buffer>,
    /// Sent on the current chain and not yet synced, each with its offset.
    unsynced: VecDeque<(u64, Bytes)>,
}

impl BlockSender {
    pub fn new(route: Arc<Route>, queued: mpsc::Receiver<Buffer>) -> Self {
        Self { route, queued, resend: VecDeque::new(), unsynced: VecDeque::new() }
    }

    /// Sends everything that is queued, at most `capacity` bytes. It makes one block, unless a chain breaks or idles.
    pub async fn run(mut self, mut capacity: u64) -> Result<Vec<wire::Block>> {
        let (mut blocks, mut trouble) = (Vec::new(), None);
        loop {
            if self.resend.is_empty() {
                let Some(first) = self.queued.recv().await else { return Ok(blocks) };
                self.resend.push_back(first);
            }
            let mut block = self.allocate(trouble.as_ref()).await?;
            let (id, sent) = (BlockId::from(block.name), self.send(&mut block, capacity).await);
            if block.length > 0 {
                (capacity, trouble) = (capacity - block.length, None);
                blocks.push(wire::Block { grant: None, ..block });
            }
            let Err(fault) = sent else { continue };
            let since = trouble.map_or_else(Instant::now, |(since, _)| since);
            let Some(node) = fault.node.filter(|_| since.elapsed() < TROUBLE_MAX) else { return Err(fault) };
            tracing::info!(block = %id, %fault, "the chain broke, so the block is sealed");
            let avoid_for = if fault.kind == ErrorKind::Unreachable { AVOID_UNREACHABLE } else { AVOID_REFUSING };
            self.route.avoid.lock().unwrap().insert(node.0, Instant::now() + avoid_for);
            trouble = Some((since, fault));
            while let Some((offset, packets)) = self.unsynced.pop_back() {
                // They get new checksums, which must not cover up damage since the first.
                packet::verify(&packets, id, offset)?;
                self.resend.push_front(Buffer::concat(&[packets]));
            }
        }
    }

    async fn allocate(&self, trouble: Option<&(Instant, Error)>) -> Result<wire::Block> {
        let Route { client, owner, replicas, avoid, .. } = &*self.route;
        let since = trouble.map_or_else(Instant::now, |(since, _)| *since);
        loop {
            avoid.lock().unwrap().retain(|_, until| *until > Instant::now());
            let avoided = avoid.lock().unwrap().keys().copied().collect();
            let request =
                wire::AllocateBlock { owner: owner.0, replicas: *replicas, near: client.near.0, avoid: avoided };
            let too_few_nodes = match client.control.call(request).await {
                Err(error) if error.kind == ErrorKind::Other => error,
                allocated => return allocated,
            };
            // A node that is down may only be restarting. One that refused would refuse again.
            match trouble {
                Some((_, fault)) if fault.kind != ErrorKind::Unreachable => return Err(fault.clone()),
                _ if since.elapsed() > PATIENCE => return Err(too_few_nodes),
                _ => {}
            }
            avoid.lock().unwrap().clear();
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Keeps `block.length` at what the whole chain has synced.
    async fn send(&mut self, block: &mut wire::Block, capacity: u64) -> Result<()> {
        let network = self.route.client.control.network();
        let chain = Chain::open(network, block.name, block.grant.clone(), capacity, &block.places).await?;
        // Each gives the length that it proves synced.
        let mut acknowledgements = VecDeque::<BoxFuture<'static, Result<u64>>>::new();
        let (mut sent, mut sync_asked, mut idle_left) = (0, 0, IDLE_MAX);
        loop {
            let next = match self.resend.pop_front() {
                None => {
                    let (began, next) = (Instant::now(), tokio::time::timeout(idle_left, self.queued.recv()).await);
                    idle_left = idle_left.saturating_sub(began.elapsed());
                    next.unwrap_or(None)
                }
                again => again,
            };
            let ended = next.is_none();
            if let Some(mut packets) = next {
                packet::stamp(&mut packets, block.name.into(), sent);
                let packets = packets.freeze();
                self.unsynced.push_back((sent, packets.clone()));
                acknowledgements.push_back(chain.send(sent, packets.clone()).await.map_ok(|()| 0).boxed());
                sent += packet::data_length(packets.len()) as u64;
            }
            if sent - sync_asked >= if ended { 1 } else { self.route.window / 2 } {
                acknowledgements.push_back(chain.sync(sent).await.map_ok(move |()| sent).boxed());
                sync_asked = sent;
            }
            while sent - block.length > if ended { 0 } else { self.route.window } {
                block.length = block.length.max(acknowledgements.pop_front().expect("a sync is pending").await?);
                self.unsynced.retain(|(offset, _)| *offset >= block.length);
            }
            if ended {
                return Ok(());
            }
        }
    }
}
