//! Starts the Raft member, and serves requests from it.

use crate::log_store::LogStore;
use crate::queries::{Query, needs_reports};
use crate::raft::{Alone, Command, Types};
use crate::state::is_logged;
use crate::state_machine::StateMachine;
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, Raft, ReadPolicy, ServerState};
use shardmill_base::{Context, Error, ErrorKind, Result};
use shardmill_rpc::Secret;
use shardmill_rpc::wire::{self, Reply, Request};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt::Display, path::Path, sync::Arc};

const MEMBER_ID: u64 = 1;
const FIRST_INCARNATION: u16 = 1;
const TICK: Duration = Duration::from_millis(250);
/// How long a new leader holds back answers that its missing reports could make wrong.
const REPORT_PATIENCE: Duration = Duration::from_secs(5);
const REPORT_POLL: Duration = Duration::from_millis(10);

/// A running control member. It stops when it is dropped.
pub struct ControlPlane {
    pub(crate) raft: Raft<Types, StateMachine>,
    machine: StateMachine,
    secret: Secret,
    started: Instant,
}

fn unavailable(cause: impl Display) -> Error {
    ErrorKind::Unreachable.because(format!("the control plane cannot serve: {cause}"))
}

impl ControlPlane {
    /// Starts a group of one on the database at `path`, or in memory. Returns once it has replayed its log.
    pub async fn start(path: Option<&Path>, address: &str, secret: Secret) -> Result<Arc<Self>> {
        let name = || path.map_or("the control plane's log".into(), |path| path.display().to_string());
        let log = LogStore::open(path).await.context(name)?;
        let machine = StateMachine::open(log.clone()).await.context(name)?;
        let config =
            openraft::Config { cluster_name: "shardmill".into(), ..<_>::default() }.validate().map_err(unavailable)?;
        let raft = Raft::new(MEMBER_ID, Arc::new(config), Alone, log, machine.clone()).await.map_err(unavailable)?;
        if !raft.is_initialized().await.map_err(unavailable)? {
            raft.initialize(BTreeMap::from([(MEMBER_ID, BasicNode::new(address))])).await.map_err(unavailable)?;
        }
        raft.wait(None).state(ServerState::Leader, "a group of one elects itself").await.map_err(unavailable)?;
        let plane = Self { raft, machine, secret, started: Instant::now() };
        // It changes nothing after the first time, but by its reply all earlier entries have been applied.
        plane.propose(wire::Found { history: Secret::random_number().max(1), incarnation: FIRST_INCARNATION }).await?;
        Ok(Arc::new(Self { started: Instant::now(), ..plane }))
    }

    /// Ends sessions as they expire. It returns only if the member can no longer write its log.
    pub async fn run(&self) -> Error {
        loop {
            tokio::time::sleep(TICK).await;
            let expired = {
                let known = &mut *self.machine.lock();
                known.soft.tick(&known.state, Instant::now())
            };
            for session in expired {
                tracing::info!(%session, "a session has expired");
                let _ = self.propose(wire::ReleaseLease { token: session.0 }).await;
            }
            if let Err(cause) = self.raft.metrics().borrow_watched().running_state.clone() {
                return ErrorKind::Other.because(format!("the control plane has stopped: {cause}"));
            }
        }
    }

    pub async fn handle(&self, envelope: wire::RequestEnvelope) -> Result<Reply> {
        if is_logged(&envelope.request) {
            return self.change(envelope).await;
        }
        while needs_reports(&envelope.request) && self.started.elapsed() < REPORT_PATIENCE && self.awaits_reports() {
            tokio::time::sleep(REPORT_POLL).await;
        }
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(unavailable)?;
        let term = self.raft.metrics().borrow_watched().current_term;
        let known = &mut *self.machine.lock();
        Query { state: &known.state, soft: &mut known.soft, secret: &self.secret, term, now: Instant::now() }
            .answer(envelope.request)
    }

    fn awaits_reports(&self) -> bool {
        let known = self.machine.lock();
        known.soft.awaits_reports(&known.state)
    }

    async fn propose(&self, request: impl Into<Request>) -> Result<Reply> {
        self.change(wire::RequestEnvelope { request: request.into(), ..<_>::default() }).await
    }

    async fn change(&self, mut envelope: wire::RequestEnvelope) -> Result<Reply> {
        let parts = match &mut envelope.request {
            Request::CloseFile(close) => std::slice::from_mut(&mut *close.part),
            Request::FinishJob(finish) => &mut finish.output[..],
            _ => &mut [],
        };
        // Places are soft state, and stay out of the log. They are known before the file can be seen.
        for part in parts {
            let known = &mut *self.machine.lock();
            known.soft.written(&known.state, &part.blocks);
            part.blocks.iter_mut().for_each(|block| (block.places, block.grant) = <_>::default());
        }
        let command = Command { request: wire::encode_request(&envelope).into(), unix_ms: wire::unix_ms() };
        wire::decode_reply(&self.raft.client_write(command).await.map_err(unavailable)?.data)
    }
}
