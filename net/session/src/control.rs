//! Calls to the control plane, retried until a member answers.

use crate::ClusterFile;
use crate::session::Session;
use shardmill_base::limits::SESSION_TERM;
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_rpc::wire::{self, IsRequest};
use shardmill_rpc::{Call, Network, Secret};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::runtime::Handle;

/// A cluster that has never answered is probably not running, so its user hears soon.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A handle to a cluster's control plane. Clones share its connections and its session.
#[derive(Clone)]
pub struct Control {
    pub(crate) shared: Arc<Shared>,
    fences: Vec<u64>,
}

pub(crate) struct Shared {
    network: Network,
    members: Vec<String>,
    leader: AtomicUsize,
    has_answered: AtomicBool,
    client: u64,
    last_request: AtomicU64,
    pub runtime: Handle,
    pub session: tokio::sync::Mutex<Option<Session>>,
}

impl Control {
    /// Must be called within a tokio runtime, which then carries the connections.
    pub fn connect(file: &ClusterFile) -> Self {
        Self::over(Network::on_tokio(file.credential()), file.control.clone())
    }

    pub fn over(network: Network, members: Vec<String>) -> Self {
        let shared = Shared {
            network,
            members,
            leader: AtomicUsize::new(0),
            has_answered: AtomicBool::new(false),
            client: Secret::random_number(),
            last_request: AtomicU64::new(0),
            runtime: Handle::current(),
            session: <_>::default(),
        };
        Self::unfenced(Arc::new(shared))
    }

    pub(crate) fn unfenced(shared: Arc<Shared>) -> Self {
        Self { shared, fences: Vec::new() }
    }

    pub fn network(&self) -> &Network {
        &self.shared.network
    }

    pub fn runtime(&self) -> &Handle {
        &self.shared.runtime
    }

    /// A handle whose changes are refused once the lease `fence` has ended.
    pub fn fenced_by(&self, fence: Token) -> Self {
        Self { shared: self.shared.clone(), fences: [&self.fences[..], &[fence.0]].concat() }
    }

    /// The nodes that can take work.
    pub async fn live_nodes(&self) -> Result<Vec<wire::Node>> {
        let nodes = self.call(wire::GetStatus {}).await?.nodes.into_iter();
        Ok(nodes.filter(|status| status.live).map(|status| *status.node).collect())
    }

    /// Every try carries the same request id, so a change takes effect once.
    pub async fn call<R: IsRequest + Clone>(&self, request: R) -> Result<R::Reply> {
        let shared = &self.shared;
        let id = wire::RequestId { client: shared.client, sequence: shared.last_request.fetch_add(1, Relaxed) };
        let call = Call::from(request).id(id).fences(self.fences.clone()).deadline(SESSION_TERM);
        let patience = if shared.has_answered.load(Relaxed) { SESSION_TERM } else { FIRST_CONTACT_PATIENCE };
        let started = Instant::now();
        loop {
            let leader = shared.leader.load(Relaxed);
            match shared.network.control(&shared.members[leader]).exchange(call.clone()).await {
                Err(error) if error.kind == ErrorKind::Unreachable => {
                    if started.elapsed() >= patience {
                        return Err(error.kind.because(format!("{error}; check that the cluster is running")));
                    }
                    tracing::debug!(%error, "retrying a control call");
                    shared.leader.store((leader + 1) % shared.members.len(), Relaxed);
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                outcome => {
                    shared.has_answered.store(true, Relaxed);
                    return Ok(outcome?.reply);
                }
            }
        }
    }
}
