//! Raft's own messages, between members.

use crate::ControlPlane;
use crate::raft::{Types, decode, encode, unavailable};
use crate::snapshot::{Image, Meta, PIECE_BYTES};
use crate::transfers::Transfers;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, stream_append_sequential, v2::RaftNetworkV2};
use openraft::raft::{AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest};
use openraft::raft::{StreamAppendError, TransferLeaderResponse, VoteRequest, VoteResponse};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{BasicNode, RaftNetworkFactory, Snapshot};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_rpc::{Call, Network, Secret, wire};
use std::os::unix::fs::FileExt;
use std::{sync::Arc, time::Duration};

const CALL_DEADLINE: Duration = Duration::from_secs(5);
const COMMIT_NEWS_DELAY: Duration = Duration::from_millis(1);
/// The receiver reads the whole snapshot and saves it before it answers.
const INSTALL_DEADLINE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    SnapshotPiece { transfer: u64, offset: u64, bytes: ByteBuf },
    InstallSnapshot { transfer: u64, vote: VoteOf<Types>, meta: Meta },
}

pub struct Peers(pub Network);

pub struct Peer {
    network: Network,
    id: u64,
    address: String,
    /// It carries the log, and not heartbeats.
    replicates: bool,
}

impl RaftNetworkFactory<Types> for Peers {
    type Network = Peer;

    async fn new_client(&mut self, id: u64, node: &BasicNode) -> Peer {
        Peer { network: self.0.clone(), id, address: node.addr.clone(), replicates: true }
    }

    async fn new_heartbeat_client(&mut self, id: u64, node: &BasicNode) -> Peer {
        Peer { replicates: false, ..self.new_client(id, node).await }
    }
}

/// A request with no entries only tells of a commit, and so does the next. Under load that halves the messages.
fn fold_commit_news(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Unpin,
) -> impl Stream<Item = AppendEntriesRequest<Types>> {
    stream::unfold(Box::pin(requests.peekable()), async |mut requests| {
        let mut request = requests.next().await?;
        if request.entries.is_empty() {
            let follows = |next: &AppendEntriesRequest<_>| next.prev_log_id == request.prev_log_id;
            let next = tokio::time::timeout(COMMIT_NEWS_DELAY, requests.as_mut().next_if(follows)).await;
            request = next.ok().flatten().unwrap_or(request);
        }
        Some((request, requests))
    })
}

impl Peer {
    async fn call<T: DeserializeOwned>(&self, message: Message) -> Result<T, Unreachable<Types>> {
        let deadline =
            if matches!(message, Message::InstallSnapshot { .. }) { INSTALL_DEADLINE } else { CALL_DEADLINE };
        let call = Call::from(wire::RaftCall { to: self.id, body: encode(&message) }).deadline(deadline);
        let reply =
            async { Ok::<_, Error>(decode(&self.network.control(&self.address).exchange(call).await?.reply.body)?) };
        reply.await.map_err(|error| Unreachable::new(&error))
    }

    async fn send_snapshot(
        &self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Image>,
    ) -> Result<SnapshotResponse<Types>, Unreachable<Types>> {
        let transfer = Secret::random_number();
        for offset in (0..).step_by(PIECE_BYTES) {
            let bytes = snapshot.snapshot.piece(offset).await.map_err(|error| Unreachable::new(&error))?;
            if bytes.is_empty() {
                break;
            }
            self.call::<()>(Message::SnapshotPiece { transfer, offset, bytes: bytes.into() }).await?;
        }
        self.call(Message::InstallSnapshot { transfer, vote, meta: snapshot.meta }).await
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.call::<Result<_, StreamAppendError<Types>>>(Message::Append(request)).await?.map_err(Into::into))
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let requests = if self.replicates { fold_commit_news(requests).boxed() } else { requests.boxed() };
        stream_append_sequential(self, requests, option)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::Vote(request)).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::PreVote(request)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Message::TransferLeader(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Image>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            sent = self.send_snapshot(vote, snapshot) => Ok(sent?),
            closed = cancelled => Err(closed.into()),
        }
    }
}

impl ControlPlane {
    pub(crate) async fn answer_peer(&self, call: wire::RaftCall) -> Result<wire::RaftReply> {
        if call.to != *self.raft.node_id() {
            return Err(
                ErrorKind::Conflict.because("the member there has lost its log; see `shardmill cluster member add`")
            );
        }
        let body = match decode(&call.body)? {
            Message::Append(request) => {
                encode(&self.raft.append_entries(request).await.map_err(unavailable)?.map_err(StreamAppendError::from))
            }
            Message::Vote(request) => encode(&self.raft.vote(request).await.map_err(unavailable)?),
            Message::PreVote(request) => encode(&self.raft.pre_vote(request).await.map_err(unavailable)?),
            Message::TransferLeader(request) => {
                encode(&self.raft.handle_transfer_leader(request).await.map_err(unavailable)?)
            }
            Message::SnapshotPiece { transfer, offset, bytes } => {
                if offset == 0 {
                    let (image, mut arriving) =
                        (Image(Arc::new(self.machine.scratch_file()?)), self.arriving.lock().unwrap());
                    // Only the latest can be installed.
                    *arriving = Transfers::default();
                    arriving.begin(transfer, image);
                }
                let image = self.arriving_snapshot(transfer)?;
                encode(
                    &tokio::task::spawn_blocking(move || image.0.write_all_at(&bytes, offset))
                        .await
                        .map_err(unavailable)??,
                )
            }
            Message::InstallSnapshot { transfer, vote, meta } => {
                let snapshot = Snapshot { meta, snapshot: self.arriving_snapshot(transfer)? };
                self.arriving.lock().unwrap().end(transfer);
                encode(&self.raft.install_full_snapshot(vote, snapshot).await.map_err(unavailable)?)
            }
        };
        Ok(wire::RaftReply { body })
    }

    fn arriving_snapshot(&self, transfer: u64) -> Result<Image> {
        let arriving = self.arriving.lock().unwrap().resume(transfer);
        arriving.ok_or_else(|| ErrorKind::Conflict.because("that snapshot has been given up"))
    }
}
