//! The nodes that have joined the cluster. A node is up while its session lasts.

use crate::Leases;
use serde::{Deserialize, Serialize};
use shardmill_base::{NodeId, Result, Token};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member<Description> {
    pub session: Token,
    pub description: Description,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Membership<Description> {
    members: BTreeMap<NodeId, Member<Description>>,
}

impl<Description> Membership<Description> {
    /// Returns the session of the node's earlier run, which must end so that its leases pass on at once.
    pub fn join(&mut self, leases: &Leases, node: NodeId, member: Member<Description>) -> Result<Option<Token>> {
        let session = member.session;
        leases.check(session)?;
        Ok(self.members.insert(node, member).map(|earlier| earlier.session).filter(|&earlier| earlier != session))
    }

    pub fn get(&self, node: NodeId) -> Option<&Member<Description>> {
        self.members.get(&node)
    }

    pub fn get_mut(&mut self, node: NodeId) -> Option<&mut Member<Description>> {
        self.members.get_mut(&node)
    }

    pub fn insert(&mut self, node: NodeId, member: Member<Description>) {
        self.members.insert(node, member);
    }

    pub fn remove(&mut self, node: NodeId) -> Option<Member<Description>> {
        self.members.remove(&node)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (NodeId, &Member<Description>)> {
        self.members.iter().map(|(&node, member)| (node, member))
    }
}
