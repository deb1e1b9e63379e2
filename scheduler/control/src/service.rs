//! Starts a Raft member, and serves requests from it.

use crate::log_store::LogStore;
use crate::peers::Peers;
use crate::preparation::{prepare, sequel};
use crate::proposer::Proposer;
use crate::queries::{Query, needs_contact};
use crate::raft::{Types, unavailable};
use crate::soft_state::SoftState;
use crate::state::{State, is_logged};
use crate::state_machine::{Knowledge, StateMachine};
use crate::transfers::Transfers;
use openraft::async_runtime::WatchReceiver;
use openraft::{Raft, ReadPolicy, ServerState, SnapshotPolicy};
use shardmill_base::{Context, ErrorKind, NodeId, Result};
use shardmill_namespace::placement::Origin;
use shardmill_rpc::wire::{self, Reply, Request};
use shardmill_rpc::{Answer, Keyring, Network, Outcome};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long a request waits here for a leader to begin its reign, before its client is told to try again.
const REIGN_PATIENCE: Duration = Duration::from_secs(1);

/// One member's place in its group.
#[derive(Clone)]
pub struct Settings {
    /// Without one, the log lives in memory.
    pub directory: Option<PathBuf>,
    /// As the other members spell it.
    pub address: String,
    /// The members of a new group. A member that is not among them waits to be added.
    pub founders: Vec<String>,
    pub keyring: Keyring,
    pub network: Network,
}

/// A control member. [`Self::run`] must be polled, and it stops when it is dropped.
pub struct ControlPlane {
    pub(crate) raft: Raft<Types, StateMachine>,
    proposer: Proposer,
    pub(crate) machine: StateMachine,
    pub(crate) settings: Settings,
    /// The snapshot that is coming from the leader.
    pub(crate) arriving: Mutex<Transfers>,
    pub(crate) backups: Mutex<Transfers>,
    pub(crate) changing_members: tokio::sync::Mutex<()>,
}

fn raft_config() -> openraft::Config {
    openraft::Config {
        cluster_name: "shardmill".into(),
        heartbeat_interval: 150,
        // A follower also waits out its leader's lease, so a dead leader is replaced after 1.5 to 2 seconds.
        election_timeout_min: 500,
        election_timeout_max: 1000,
        enable_pre_vote: Some(true),
        install_snapshot_timeout: 600_000,
        // Taken by `duties`, by the log's size.
        snapshot_policy: SnapshotPolicy::Never,
        ..<_>::default()
    }
}

impl ControlPlane {
    /// A lone member leads by the time that this returns.
    pub async fn start(settings: Settings) -> Result<Arc<Self>> {
        let directory = settings.directory.as_deref();
        let name = || directory.map_or("the control plane's log".into(), |it| it.display().to_string());
        let (log, machine) =
            (LogStore::open(directory).await.context(name)?, StateMachine::open(directory).await.context(name)?);
        let (id, config) = (log.member_id(), Arc::new(raft_config().validate().map_err(unavailable)?));
        let raft = Raft::new(id, config, Peers(settings.network.clone()), log, machine.clone()).await;
        let raft = raft.map_err(|cause| ErrorKind::Other.because(cause)).context(name)?;
        let (arriving, backups, changing_members) = <_>::default();
        let plane = Arc::new(Self {
            proposer: Proposer::new(raft.clone()),
            raft,
            machine,
            settings,
            arriving,
            backups,
            changing_members,
        });
        if plane.settings.founders.len() == 1 {
            plane.found_if_new().await?;
        }
        let is_alone = plane.raft.with_raft_state(move |it| it.membership_state.effective().voter_ids().eq([id]));
        if is_alone.await.map_err(unavailable)? {
            plane
                .raft
                .wait(None)
                .state(ServerState::Leader, "a group of one elects itself")
                .await
                .map_err(unavailable)?;
            plane.begin_reign_if_due().await?;
        }
        Ok(plane)
    }

    pub(crate) fn leading_term(&self) -> Option<u64> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        (metrics.state == ServerState::Leader).then_some(metrics.current_term)
    }

    /// Runs `work` if this member leads, and its reign has begun.
    pub(crate) fn as_leader<T>(&self, work: impl FnOnce(&State, &mut SoftState) -> Result<T>) -> Result<T> {
        let term = self.leading_term();
        match &mut *self.machine.lock() {
            Knowledge { state, soft: Some(soft), .. } if Some(soft.term) == term => work(state, soft),
            _ => Err(unavailable("this member does not lead")),
        }
    }

    // Each request gets a task, so the futures of the rarer ones are boxed to keep that small.

    /// Like [`Self::handle`], and serves watches too, whose answers hold memory.
    pub async fn answer(&self, envelope: wire::RequestEnvelope) -> Outcome {
        let Request::WatchValue(watch) = &envelope.request else { return self.handle(envelope).await.map(Answer::new) };
        match self.admit(&envelope).await? {
            Some(redirect) => Ok(Answer::new(redirect)),
            None => Box::pin(self.watch(watch, &envelope)).await,
        }
    }

    pub async fn handle(&self, mut envelope: wire::RequestEnvelope) -> Result<Reply> {
        match envelope.request {
            Request::RaftCall(call) if envelope.outsider().is_none() => {
                return Box::pin(self.answer_peer(*call)).await.map(Into::into);
            }
            Request::GetMember(_) => return Box::pin(self.introduce()).await.map(Into::into),
            _ => {}
        }
        if let Some(redirect) = self.admit(&envelope).await? {
            return Ok(redirect.into());
        }
        let origin =
            envelope.origin.take().map_or_else(Origin::default, |it| Origin { node: NodeId(it.node), host: it.host });
        let mut reply = if is_logged(&envelope.request) {
            let keyring = &self.settings.keyring;
            self.presuming_lead(async { self.as_leader(|state, soft| prepare(&mut envelope, state, soft, keyring)) })
                .await?;
            let sequel = sequel(&envelope);
            let reply = self.proposer.change(envelope).await?;
            if let Some(sequel) = sequel { self.query(sequel, origin).await? } else { reply }
        } else if matches!(envelope.request, Request::AllocateBlock(_) | Request::Unwatch(_)) {
            // A block that a deposed leader has named is as good as any, and its close is checked in the log.
            self.presuming_lead(self.query(envelope, origin)).await?
        } else {
            self.confirm_lead().await?;
            self.query(envelope, origin).await?
        };
        match &mut reply {
            Reply::Status(status) => status.members = self.members(),
            Reply::Orders(orders) => orders.members = self.redirect().members,
            Reply::Key(key) => {
                key.secret = Some(self.settings.keyring.generations().credential(&key.access_key).secret.0.into())
            }
            _ => {}
        }
        Ok(reply)
    }

    /// Waits until this member can serve the request, and refuses a caller who may not ask it. Or says who leads.
    async fn admit(&self, envelope: &wire::RequestEnvelope) -> Result<Option<wire::Redirect>> {
        let (started, needs_contact) = (Instant::now(), needs_contact(&envelope.request));
        loop {
            match self.as_leader(|state, soft| Ok(needs_contact && soft.awaits_contact(state, Instant::now()))) {
                Ok(false) => break,
                Err(_) if self.leading_term().is_none() || started.elapsed() > REIGN_PATIENCE => {
                    return Ok(Some(self.redirect()));
                }
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
        let Some(principal) = envelope.outsider() else { return Ok(None) };
        let check = |state: &State, _: &mut SoftState| {
            state.authorize(principal, &envelope.request)?;
            state.check_proofs(principal, &envelope.request, &self.settings.keyring)
        };
        self.presuming_lead(async { self.as_leader(check) }).await.map(|()| None)
    }

    /// Confirms the lead only if `work` refuses. A deposed leader would refuse the keys and leases that came after it.
    async fn presuming_lead<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (term, outcome) = (self.leading_term(), work.await);
        if outcome.is_err() {
            self.confirm_lead().await?;
            (self.leading_term() == term).ok_or_else(|| unavailable("its leader has changed"))?;
        }
        outcome
    }

    /// After it, the state holds every change that was acknowledged before it.
    pub(crate) async fn confirm_lead(&self) -> Result<()> {
        Box::pin(self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await.map(drop).map_err(unavailable)
    }

    async fn query(&self, envelope: wire::RequestEnvelope, origin: Origin) -> Result<Reply> {
        let (keyring, now, principal) = (&self.settings.keyring, Instant::now(), envelope.outsider().map(String::from));
        match &envelope.request {
            Request::ChangeMember(change) => Box::pin(self.change_member((**change).clone())).await.map(Into::into),
            Request::ReadBackup(read) => Box::pin(self.read_backup((**read).clone())).await.map(Into::into),
            _ => self.as_leader(|state, soft| {
                state.check_reader(&envelope)?;
                Query { state, soft, keyring, origin, principal: principal.as_deref(), now }.answer(envelope.request)
            }),
        }
    }

    pub(crate) async fn propose(&self, request: impl Into<Request>) -> Result<Reply> {
        self.proposer.change(wire::RequestEnvelope { request: request.into(), ..<_>::default() }).await
    }
}
