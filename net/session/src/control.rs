//! Calls to the control plane, retried until its leader answers.

use crate::ClusterFile;
use crate::leader::Leader;
use crate::session::Session;
use shardmill_base::limits::SESSION_TERM;
use shardmill_base::{ErrorKind, NodeId, Result, Token};
use shardmill_rpc::wire::{self, IsRequest, Reply};
use shardmill_rpc::{Call, Network, Secret};
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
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
    node: NodeId,
}

pub(crate) struct Shared {
    network: Network,
    leader: Leader,
    has_answered: AtomicBool,
    client: u64,
    host: u64,
    requests: Mutex<Requests>,
    pub runtime: Handle,
    pub session: tokio::sync::Mutex<Option<Session>>,
}

#[derive(Default)]
struct Requests {
    last: u64,
    awaited: BTreeSet<u64>,
}

/// A request's sequence number, for as long as its caller waits.
struct Awaited<'a>(&'a Mutex<Requests>, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().awaited.remove(&self.1);
    }
}

/// Stands for this machine, so that its clients can prefer its nodes.
pub fn this_host() -> u64 {
    let name = blake3::hash(rustix::system::uname().nodename().to_bytes());
    u64::from_le_bytes(*name.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

impl Control {
    /// Must be called within a tokio runtime, which then carries the connections.
    pub fn connect(file: &ClusterFile) -> Self {
        Self::over(Network::on_tokio(file.credential()), file.control.clone())
    }

    pub fn over(network: Network, members: Vec<String>) -> Self {
        let shared = Shared {
            network,
            leader: Leader::among(members),
            has_answered: AtomicBool::new(false),
            client: Secret::random_number(),
            host: this_host(),
            requests: Mutex::default(),
            runtime: Handle::current(),
            session: <_>::default(),
        };
        Self::unfenced(Arc::new(shared))
    }

    pub(crate) fn unfenced(shared: Arc<Shared>) -> Self {
        Self { shared, fences: Vec::new(), node: NodeId::default() }
    }

    pub fn network(&self) -> &Network {
        &self.shared.network
    }

    pub fn runtime(&self) -> &Handle {
        &self.shared.runtime
    }

    /// The addresses that are or have been members, with the likeliest leader first.
    pub fn members(&self) -> Vec<String> {
        self.shared.leader.members()
    }

    pub fn learn_members(&self, addresses: &[String]) {
        self.shared.leader.learn(addresses);
    }

    /// A handle whose changes are refused once the lease `fence` has ended.
    pub fn fenced_by(&self, fence: Token) -> Self {
        Self { fences: [&self.fences[..], &[fence.0]].concat(), ..self.clone() }
    }

    /// A handle whose blocks are written to `node` first, and read from there. By default any on this machine serves.
    pub fn near(&self, node: NodeId) -> Self {
        Self { node, ..self.clone() }
    }

    /// The nodes that can take work.
    pub async fn live_nodes(&self) -> Result<Vec<wire::Node>> {
        let nodes = self.call(wire::GetStatus {}).await?.nodes.into_iter();
        Ok(nodes.filter(|status| status.live && !status.draining).map(|status| *status.node).collect())
    }

    pub async fn call<R: IsRequest + Clone>(&self, request: R) -> Result<R::Reply> {
        self.call_within(SESSION_TERM, request).await
    }

    /// Gives the leader `deadline` to answer. Every try carries the same request id, so a change takes effect once.
    pub async fn call_within<R: IsRequest + Clone>(&self, deadline: Duration, request: R) -> Result<R::Reply> {
        let Shared { network, leader, has_answered, client, host, requests, .. } = &*self.shared;
        let (awaited, oldest) = {
            let Requests { last, awaited } = &mut *requests.lock().unwrap();
            *last += 1;
            awaited.insert(*last);
            (Awaited(requests, *last), *awaited.first().expect("just inserted"))
        };
        let call = Call::from(request)
            .id(wire::RequestId { client: *client, sequence: awaited.1 })
            .answered_below(oldest)
            .origin(wire::Origin { node: self.node.0, host: *host })
            .fences(self.fences.clone())
            .deadline(deadline);
        let (started, mut is_first) = (Instant::now(), true);
        loop {
            let member = leader.guess();
            let answer = network.control(&member).send_any(call.clone()).await;
            let reply = tokio::select! {
                biased;
                answer = answer => answer.map(|answer| answer.reply),
                leader = leader.replaces(&member, network) => Ok(wire::Redirect { leader, members: Vec::new() }.into()),
            };
            if !reply.as_ref().is_err_and(|error| error.kind == ErrorKind::Unreachable) {
                has_answered.store(true, Relaxed);
            }
            let error = match reply {
                Ok(Reply::Redirect(redirect)) => {
                    leader.learn(&redirect.members);
                    if redirect.leader.is_empty() {
                        leader.pass_over(&member)
                    } else {
                        leader.follow(&redirect.leader)
                    }
                    ErrorKind::Unreachable.because("the control plane has no leader, which takes most of its members")
                }
                Err(error) if error.kind == ErrorKind::Unreachable => {
                    leader.pass_over(&member);
                    error
                }
                reply => return reply?.try_into(),
            };
            if started.elapsed() >= if has_answered.load(Relaxed) { SESSION_TERM } else { FIRST_CONTACT_PATIENCE } {
                return Err(error.kind.because(format!("{error}; check that the cluster is running")));
            }
            tracing::debug!(%error, member, "retrying a control call");
            if !std::mem::take(&mut is_first) {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}
