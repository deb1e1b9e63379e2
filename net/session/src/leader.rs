//! Which control member leads, as far as one client can tell.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use shardmill_rpc::{Network, wire};
use std::time::Duration;
use tokio::sync::watch;

/// How long a call waits before the other members are asked whether its leader has been replaced.
const DOUBT_AFTER: Duration = Duration::from_millis(300);

/// The members' addresses, with the likeliest leader first.
pub(crate) struct Leader(watch::Sender<Vec<String>>);

impl Leader {
    pub fn among(members: Vec<String>) -> Self {
        Self(watch::Sender::new(members))
    }

    pub fn members(&self) -> Vec<String> {
        self.0.borrow().clone()
    }

    pub fn guess(&self) -> String {
        self.0.borrow()[0].clone()
    }

    fn update(&self, change: impl FnOnce(&mut Vec<String>)) {
        self.0.send_if_modified(|members| {
            let guess = members[0].clone();
            change(members);
            members[0] != guess
        });
    }

    pub fn learn(&self, addresses: &[String]) {
        self.update(|members| {
            for address in addresses {
                if !members.contains(address) {
                    members.push(address.clone());
                }
            }
        });
    }

    pub fn follow(&self, leader: &str) {
        self.update(|members| {
            members.retain(|member| member != leader);
            members.insert(0, leader.into());
        });
    }

    /// Moves on from `failed`, unless another call has done so already.
    pub fn pass_over(&self, failed: &str) {
        self.update(|members| {
            if members[0] == failed {
                members.rotate_left(1);
            }
        });
    }

    /// Ends once other calls have moved on from `awaited`.
    pub async fn moves_from(&self, awaited: &str) {
        let _ = self.0.subscribe().wait_for(|members| members[0] != awaited).await;
    }

    /// Ends once a member names another leader than `awaited`. A paused leader keeps its connections open.
    pub async fn replaces(&self, awaited: &str, network: &Network) -> String {
        loop {
            tokio::time::sleep(DOUBT_AFTER).await;
            let ask = async |member: String| {
                tokio::time::timeout(DOUBT_AFTER, network.control(&member).call(wire::GetMember::default())).await
            };
            let mut answers: FuturesUnordered<_> =
                self.members().into_iter().filter(|it| it != awaited).map(ask).collect();
            while let Some(answer) = answers.next().await {
                if let Ok(Ok(wire::Member { leader, .. })) = answer
                    && !leader.is_empty()
                    && leader != awaited
                {
                    return leader;
                }
            }
        }
    }
}
