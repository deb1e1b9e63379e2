//! The answers that clients may still ask for again, so that a retried change takes effect once.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::RequestId;
use std::collections::BTreeMap;

/// Longer than any client goes on retrying.
const CLIENT_MEMORY_MS: u64 = 120_000;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Client {
    heard_unix_ms: u64,
    answered_below: u64,
    replies: BTreeMap<u64, ByteBuf>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Replies {
    clients: BTreeMap<u64, Client>,
    swept_unix_ms: u64,
}

impl Replies {
    /// The first reply, if the request has had one. It is an error if its client has since stopped waiting for it.
    pub fn recall(&mut self, id: RequestId, answered_below: u64, now: u64) -> Result<Option<ByteBuf>> {
        let client = self.clients.entry(id.client).or_default();
        (client.heard_unix_ms, client.answered_below) = (now, client.answered_below.max(answered_below));
        while client
            .replies
            .first_entry()
            .filter(|it| *it.key() < client.answered_below)
            .map(|it| it.remove())
            .is_some()
        {}
        let reply = match id.sequence < client.answered_below {
            true => Err(ErrorKind::Cancelled.because("the request came after its client had given it up")),
            false => Ok(client.replies.get(&id.sequence).cloned()),
        };
        // Only those that were silent at the last sweep too go, so a clock that jumps once forgets nobody.
        if now.abs_diff(self.swept_unix_ms) > CLIENT_MEMORY_MS {
            let last_sweep = std::mem::replace(&mut self.swept_unix_ms, now);
            self.clients.retain(|_, client| client.heard_unix_ms >= last_sweep.min(now));
        }
        reply
    }

    pub fn remember(&mut self, id: RequestId, reply: ByteBuf) {
        self.clients.entry(id.client).or_default().replies.insert(id.sequence, reply);
    }
}
