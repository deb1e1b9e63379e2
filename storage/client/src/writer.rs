//! Cuts a stream of bytes into packets and blocks.

use crate::block_sender::{BlockSender, Target};
use crate::{Client, WriteOptions};
use shardmill_base::limits::*;
use shardmill_base::packet::{self, DATA_BYTES, HEADER_BYTES};
use shardmill_base::{Alignment, Buffer, ErrorKind, Result, Token};
use shardmill_rpc::wire;
use std::{collections::VecDeque, io::Read, sync::Arc};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// The next block starts while the one before it syncs, so the disks never idle.
pub const BLOCKS_IN_FLIGHT: usize = 2;
const SENDS_QUEUED: usize = 2;

/// Writes a series of blocks under one lease. Bytes land in their place among the packets, and are not copied again.
pub struct BlockWriter {
    target: Arc<Target>,
    /// Of the current block.
    block_bytes: u64,
    /// The writer's guess at its whole length, or zero.
    expected_bytes: u64,
    /// The data that has been handed to senders.
    handed_over: u64,
    packets: Buffer,
    /// The free part of the current packet.
    position: usize,
    limit: usize,
    /// The data of the current block that has been handed to its sender.
    sent: u64,
    queue: Option<mpsc::Sender<Buffer>>,
    senders: VecDeque<AbortOnDropHandle<Result<Vec<wire::Block>>>>,
    blocks: Vec<wire::Block>,
    /// Bytes were lost with the first failure, so every later call repeats it.
    failure: Result<()>,
}

impl BlockWriter {
    /// The blocks are deleted when the lease `owner` ends, unless a file has them by then.
    pub fn new(client: Client, owner: Token, options: WriteOptions) -> Result<Self> {
        Self::to(Target {
            client,
            owner,
            options: WriteOptions { alignment: Alignment::None, ..options },
            destination: None,
        })
    }

    pub(crate) fn to(target: Target) -> Result<Self> {
        let options = target.options;
        options.check()?;
        Ok(Self {
            target: Arc::new(target),
            expected_bytes: 0,
            handed_over: 0,
            block_bytes: options.block_bytes,
            packets: Buffer::new(SEND_BYTES),
            position: HEADER_BYTES,
            limit: PACKET_BYTES,
            sent: 0,
            queue: None,
            senders: VecDeque::new(),
            blocks: Vec::new(),
            failure: Ok(()),
        })
    }

    /// Lets the last block claim no more space than it should need. More may be written all the same.
    pub(crate) fn expect(&mut self, bytes: u64) {
        self.expected_bytes = bytes;
        self.size_next_block();
    }

    fn size_next_block(&mut self) {
        let (left, most) = (self.expected_bytes.saturating_sub(self.handed_over), self.target.options.block_bytes);
        self.block_bytes = if left == 0 { most } else { left.clamp(BLOCK_BYTES_MIN, most) };
    }

    /// Writes `bytes` if that needs no waiting.
    #[inline]
    pub fn try_write(&mut self, bytes: &[u8]) -> bool {
        let fits = bytes.len() <= self.limit - self.position;
        if fits {
            self.packets[self.position..][..bytes.len()].copy_from_slice(bytes);
            self.position += bytes.len();
        }
        fits
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !self.try_write(bytes) {
            let head = bytes.split_off(..self.limit - self.position).expect("they did not fit");
            self.try_write(head);
            self.next_packet().await?;
        }
        Ok(())
    }

    /// Writes all of `source`, and returns its length. It blocks, so it must not run on the runtime's own threads.
    pub fn copy_from(&mut self, mut source: impl Read) -> Result<u64> {
        let (runtime, mut length) = (self.target.client.control.runtime().clone(), 0);
        loop {
            if self.position == self.limit {
                runtime.block_on(self.next_packet())?;
            }
            match source.read(&mut self.packets[self.position..self.limit]) {
                Ok(0) => return Ok(length),
                Ok(read) => (self.position, length) = (self.position + read, length + read as u64),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn next_packet(&mut self) -> Result<()> {
        self.failure.clone()?;
        if self.position == SEND_BYTES || self.left_in_block() == 0 {
            self.send_or_break(self.block_bytes).await;
            self.position = 0;
        }
        let room = DATA_BYTES.min(self.left_in_block() as usize);
        self.position += HEADER_BYTES;
        self.limit = self.position + room;
        self.failure.clone()
    }

    pub(crate) fn left_in_block(&self) -> u64 {
        self.block_bytes - self.sent - packet::data_length(self.position) as u64
    }

    /// If the caller stops waiting, the packets are gone, and the buffer holds its last user's bytes.
    async fn send_or_break(&mut self, capacity: u64) {
        self.failure = Err(ErrorKind::Cancelled.because("an earlier write did not finish"));
        self.failure = self.send(capacity).await;
    }

    /// Hands the buffered packets over. If they start a block, it gets room for `capacity` bytes.
    async fn send(&mut self, capacity: u64) -> Result<()> {
        let mut packets = std::mem::replace(&mut self.packets, Buffer::new(SEND_BYTES));
        packets.truncate(self.position);
        self.sent = (self.sent + packet::data_length(self.position) as u64) % self.block_bytes;
        if self.queue.is_none() {
            self.settle(BLOCKS_IN_FLIGHT - 1).await?;
            let (queue, queued) = mpsc::channel(SENDS_QUEUED);
            let sender = self
                .target
                .client
                .control
                .runtime()
                .spawn(BlockSender::new(self.target.clone(), queued, self.handed_over).run(capacity));
            self.senders.push_back(AbortOnDropHandle::new(sender));
            self.queue = Some(queue);
        }
        self.handed_over += packet::data_length(self.position) as u64;
        if self.queue.as_ref().expect("just opened").send(packets).await.is_err() {
            return Err(self.settle(0).await.expect_err("a sender stops early only when it fails"));
        }
        if self.sent == 0 {
            self.queue = None;
            self.size_next_block();
        }
        Ok(())
    }

    /// Waits until at most `running` blocks are unfinished.
    async fn settle(&mut self, running: usize) -> Result<()> {
        while self.senders.len() > running {
            let sender = self.senders.pop_front().expect("one is running");
            self.blocks.extend(sender.await.map_err(|cause| ErrorKind::Cancelled.because(cause))??);
        }
        Ok(())
    }

    /// Ends the current block here. What follows starts another.
    pub(crate) async fn end_block(&mut self) -> Result<()> {
        self.failure.clone()?;
        let buffered = packet::data_length(self.position) as u64;
        if buffered > 0 {
            self.position = packet::framed_length(buffered) as usize;
            self.send_or_break(buffered).await;
        }
        (self.queue, self.sent, self.position, self.limit) = (None, 0, HEADER_BYTES, PACKET_BYTES);
        self.failure.clone()
    }

    /// The blocks, once each is synced on all of its replicas.
    pub async fn finish(mut self) -> Result<wire::Part> {
        self.end_block().await?;
        self.settle(0).await?;
        Ok(wire::Part { blocks: self.blocks })
    }
}
