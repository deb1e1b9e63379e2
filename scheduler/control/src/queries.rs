//! Requests that the leader answers from what it knows, with no log entry.

use crate::soft_state::{SoftState, describe};
use crate::state::State;
use shardmill_base::{BlockId, ErrorKind, NodeId, Result, Token};
use shardmill_namespace::{Inode, TreePath, placement};
use shardmill_rpc::Secret;
use shardmill_rpc::wire::{self, Access, Reply, Request};
use std::time::{Duration, Instant};

const ENTRIES_PER_PAGE: usize = 1000;
/// A reader whose grant has expired asks for a new one.
const BLOCK_GRANT_LIFE: Duration = Duration::from_secs(60 * 60);
/// A shuffle's grant must outlast the job.
const SHUFFLE_GRANT_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// A block's serial is its leader's term, then a counter. So it is new without being logged.
const SERIAL_COUNTER_BITS: u32 = 36;

pub struct Query<'a> {
    pub state: &'a State,
    pub soft: &'a mut SoftState,
    pub secret: &'a Secret,
    pub term: u64,
    pub now: Instant,
}

/// Whether the answer depends on the nodes' reports.
pub fn needs_reports(request: &Request) -> bool {
    match request {
        Request::Stat(stat) => stat.with_blocks,
        Request::List(list) => list.with_blocks,
        other => matches!(other, Request::LocateBlock(_) | Request::AllocateBlock(_) | Request::GetStatus(_)),
    }
}

impl Query<'_> {
    pub fn answer(&mut self, request: Request) -> Result<Reply> {
        let Self { state, term, now, .. } = *self;
        Ok(match request {
            Request::RenewLease(renew) => self.soft.terms.renew(&state.leases, Token(renew.token), now)?.into(),
            Request::Heartbeat(beat) => self.soft.heartbeat(state, &beat, term, now)?.into(),
            Request::GetStatus(_) => self.status().into(),
            Request::Stat(stat) => {
                let path = TreePath::parse(&stat.path)?;
                self.entry(&path, state.tree.get(&path)?, stat.with_blocks).into()
            }
            Request::List(list) => self.list(&list)?.into(),
            Request::CheckDestination(check) => state.check_destination(&check.destination).map(drop)?.into(),
            Request::AllocateBlock(allocate) => self.allocate(&allocate)?.into(),
            Request::LocateBlock(locate) if state.is_garbage(locate.name.into()) => {
                return Err(ErrorKind::NotFound.because("the file was removed or replaced while it was being read"));
            }
            Request::LocateBlock(locate) => self.locate(locate.name.into(), locate.length).into(),
            Request::GrantShuffle(grant) => {
                state.leases.check(Token(grant.owner))?;
                let object = wire::BlockName { owner: grant.owner, serial: 0 };
                Reply::Grant(self.secret.grant(Access::Shuffle, object, SHUFFLE_GRANT_LIFE))
            }
            Request::GetJob(get) => state.jobs.record(Token(get.job))?.into(),
            other => return Err(wire::unsupported(&other)),
        })
    }

    fn status(&mut self) -> wire::Status {
        let state = self.state;
        let describe = |(id, _)| {
            let (live, free_bytes) =
                (self.soft.is_live(state, id), self.soft.contacts.get(&id).map_or(0, |it| it.free_bytes));
            let held = self.soft.replicas.holdings(id);
            wire::NodeStatus {
                node: Box::new(describe(state, id)),
                live,
                blocks: held.blocks,
                used_bytes: held.bytes,
                free_bytes,
            }
        };
        let nodes = state.nodes.iter().map(describe).collect();
        wire::Status {
            nodes,
            files: state.tree.file_count(),
            blocks: state.tree.block_count(),
            running_jobs: state.jobs.running_count(),
        }
    }

    fn entry(&self, path: &TreePath, inode: &Inode, with_blocks: bool) -> wire::Entry {
        let path = path.to_string();
        match inode {
            Inode::Directory(directory) => {
                wire::Entry { path, is_directory: true, modified_unix_ms: directory.modified_unix_ms, ..<_>::default() }
            }
            Inode::File(file) => wire::Entry {
                path,
                is_directory: false,
                length: file.length(),
                replicas: file.replicas,
                modified_unix_ms: file.modified_unix_ms,
                blocks: file
                    .blocks
                    .iter()
                    .take_while(|_| with_blocks)
                    .map(|block| self.locate(block.id, block.length))
                    .collect(),
            },
        }
    }

    fn list(&self, list: &wire::List) -> Result<wire::Listing> {
        let path = TreePath::parse(&list.path)?;
        Ok(match self.state.tree.get(&path)? {
            Inode::Directory(directory) => {
                let mut children = directory.children_after(&list.after);
                let page = children.by_ref().take(ENTRIES_PER_PAGE);
                let entries = page.map(|(name, inode)| self.entry(&path.join(name), inode, list.with_blocks)).collect();
                wire::Listing { entries, more: children.next().is_some() }
            }
            file => wire::Listing { entries: vec![self.entry(&path, file, list.with_blocks)], more: false },
        })
    }

    fn place(&self, node: NodeId, shard: u16) -> Option<wire::Place> {
        Some(wire::Place { node: node.0, address: self.soft.contacts.get(&node)?.node.address.clone(), shard })
    }

    /// Live replicas come first, in an order that spreads a file's reads over them.
    fn locate(&self, block: BlockId, length: u64) -> wire::Block {
        let mut replicas: Vec<_> = self.soft.replicas.complete(block, length).collect();
        fastrand::shuffle(&mut replicas);
        replicas.sort_by_key(|replica| !self.soft.is_live(self.state, replica.node));
        let places = replicas.into_iter().filter_map(|replica| self.place(replica.node, replica.shard)).collect();
        wire::Block {
            name: block.into(),
            length,
            places,
            grant: Some(self.secret.grant(Access::ReadBlock, block.into(), BLOCK_GRANT_LIFE)),
        }
    }

    fn allocate(&mut self, allocate: &wire::AllocateBlock) -> Result<wire::Block> {
        self.state.leases.check(Token(allocate.owner))?;
        let (nodes, near) = (self.state.nodes.iter(), NodeId(allocate.near));
        let registered = nodes.len();
        let usable =
            nodes.map(|(id, _)| id).filter(|&id| self.soft.is_live(self.state, id) && !allocate.avoid.contains(&id.0));
        let chain = placement::choose_chain(
            usable.collect(),
            registered,
            allocate.replicas.max(1).into(),
            near,
            &mut fastrand::Rng::new(),
        )?;
        self.soft.blocks_named += 1;
        let count = self.soft.blocks_named;
        let name = wire::BlockName { owner: allocate.owner, serial: self.term << SERIAL_COUNTER_BITS | count };
        let shard = |node| (count % u64::from(self.soft.contacts[&node].node.shards.max(1))) as u16;
        let places = chain.into_iter().filter_map(|node| self.place(node, shard(node))).collect();
        Ok(wire::Block {
            name,
            length: 0,
            places,
            grant: Some(self.secret.grant(Access::WriteBlock, name, BLOCK_GRANT_LIFE)),
        })
    }
}
