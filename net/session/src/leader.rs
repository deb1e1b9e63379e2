//! Which control member leads, as far as one client can tell.

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use shardmill_rpc::{Network, wire};
use std::{sync::Mutex, time::Duration};

/// How long a call waits before the other members are asked whether its leader has been replaced.
const DOUBT_AFTER: Duration = Duration::from_millis(300);

/// The members' addresses, with the likeliest leader first.
pub(crate) struct Leader(Mutex<Vec<String>>);

impl Leader {
    pub fn among(members: Vec<String>) -> Self {
        Self(Mutex::new(members))
    }

    pub fn members(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub fn guess(&self) -> String {
        self.0.lock().unwrap()[0].clone()
    }

    pub fn learn(&self, addresses: &[String]) {
        let mut members = self.0.lock().unwrap();
        for address in addresses {
            if !members.contains(address) {
                members.push(address.clone());
            }
        }
    }

    pub fn follow(&self, leader: &str) {
        let mut members = self.0.lock().unwrap();
        members.retain(|member| member != leader);
        members.insert(0, leader.into());
    }

    /// Moves on from `failed`, unless another call has done so already.
    pub fn pass_over(&self, failed: &str) {
        let mut members = self.0.lock().unwrap();
        if members[0] == failed {
            members.rotate_left(1);
        }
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
