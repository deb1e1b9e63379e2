//! Puts changes in the log. Those that arrive while one entry is being committed share the next.

use crate::raft::{Command, Types, unavailable};
use crate::state_machine::StateMachine;
use openraft::Raft;
use serde_bytes::ByteBuf;
use shardmill_base::{Budget, Permit, Result};
use shardmill_rpc::wire;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

/// An entry ends with the request that takes it past either. It is applied in one go, while others wait for the state.
const ENTRY_BYTES: usize = 256 << 10;
const ENTRY_REQUESTS: usize = 256;
/// With this many callers at once, those who have just been answered are likely to be back, and an entry waits for most
/// of them. A commit costs as much as some twenty changes.
const CROWD_MIN: usize = 24;
const CROWD_DELAY: Duration = Duration::from_millis(1);

/// Without a majority nothing is committed, and callers who try again must not pile up.
const QUEUE_BYTES: usize = 32 << 20;

struct Proposal {
    request: ByteBuf,
    caller: oneshot::Sender<Result<ByteBuf>>,
    deadline: Option<Instant>,
    _memory: Permit,
}

pub struct Proposer {
    queue: mpsc::UnboundedSender<Proposal>,
    memory: Budget,
    _task: AbortOnDropHandle<()>,
}

/// Waits for the first proposal, and briefly for the `expected` ones. Drops those whose callers have given up.
async fn gather(queue: &mut mpsc::UnboundedReceiver<Proposal>, expected: usize) -> Option<Vec<Proposal>> {
    let first = queue.recv().await?;
    let (mut entry, mut bytes, now) = (Vec::new(), 0, Instant::now());
    let mut add = |proposal: Proposal| {
        if proposal.deadline.is_none_or(|deadline| now < deadline) {
            bytes += proposal.request.len();
            entry.push(proposal);
        }
        bytes < ENTRY_BYTES && entry.len() < ENTRY_REQUESTS
    };
    let (mut has_room, mut due) = (add(first), expected.saturating_sub(1));
    let mut delay = std::pin::pin!(tokio::time::sleep(CROWD_DELAY));
    while has_room && (due > 0 || !queue.is_empty()) {
        tokio::select! {
            biased;
            Some(proposal) = queue.recv() => (has_room, due) = (add(proposal), due.saturating_sub(1)),
            () = &mut delay => break,
        }
    }
    Some(entry)
}

async fn commit_all(raft: Raft<Types, StateMachine>, mut queue: mpsc::UnboundedReceiver<Proposal>) {
    let mut expected = 0;
    while let Some(entry) = gather(&mut queue, expected).await {
        let (requests, callers): (_, Vec<_>) = entry.into_iter().map(|it| (it.request, it.caller)).unzip();
        if callers.is_empty() {
            continue;
        }
        let applied = raft.client_write(Command { requests, unix_ms: wire::unix_ms() }).await;
        let crowd = callers.len() + queue.len();
        expected = if crowd >= CROWD_MIN { crowd - crowd / 10 } else { 0 };
        match applied {
            Ok(applied) => callers.into_iter().zip(applied.data).for_each(|(caller, reply)| _ = caller.send(Ok(reply))),
            Err(cause) => callers.into_iter().for_each(|caller| _ = caller.send(Err(unavailable(&cause)))),
        }
    }
}

impl Proposer {
    pub fn new(raft: Raft<Types, StateMachine>) -> Self {
        let (queue, queued) = mpsc::unbounded_channel();
        Self {
            queue,
            memory: Budget::new(QUEUE_BYTES),
            _task: AbortOnDropHandle::new(tokio::spawn(commit_all(raft, queued))),
        }
    }

    /// Returns once the change is committed and applied.
    pub async fn change(&self, envelope: wire::RequestEnvelope) -> Result<wire::Reply> {
        let (caller, reply) = oneshot::channel();
        let (request, wait) = (ByteBuf::from(wire::encode_request(&envelope)), envelope.deadline_ms);
        drop(envelope);
        let deadline = (wait > 0).then(|| Instant::now() + Duration::from_millis(wait.into()));
        let _memory =
            self.memory.try_reserve(request.len()).ok_or_else(|| unavailable("too many changes are waiting"))?;
        let _ = self.queue.send(Proposal { request, caller, deadline, _memory });
        wire::decode_reply(&reply.await.map_err(unavailable)??)
    }
}
