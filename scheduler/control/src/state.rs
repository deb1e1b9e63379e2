//! The replicated state, and what each logged request does to it. It is deterministic: the log is its only input.

use crate::jobs::Jobs;
use crate::raft::Command;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use shardmill_base::limits::REPLICAS_MAX;
use shardmill_base::{BlockId, ErrorKind, NodeId, Result, Token, part_name};
use shardmill_coordination::{Leases, Member, Membership};
use shardmill_namespace::{File, FileBlock, Tree, TreePath};
use shardmill_rpc::wire::{self, Reply, Request};
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

/// Longer than any client goes on retrying.
const REPLY_MEMORY_MS: u64 = 120_000;

/// A message kept as it was sent, so that the state needs no twin of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kept(ByteBuf);

impl Kept {
    pub fn new(request: impl Into<Request>) -> Self {
        Self(wire::encode_request(&wire::RequestEnvelope { request: request.into(), ..<_>::default() }).into())
    }

    pub fn request(&self) -> Request {
        wire::decode_request(&self.0).expect("we encoded it").request
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Random, so that nodes can tell this control plane from one that started empty in its place.
    pub history: u64,
    pub leases: Leases,
    pub tree: Tree,
    /// Each node's `Join`.
    pub nodes: Membership<Kept>,
    pub jobs: Jobs,
    replies: HashMap<(u64, u64), ByteBuf>,
    reply_ages: VecDeque<(u64, (u64, u64))>,
}

/// What a change let go of. The blocks among it may now be garbage.
#[derive(Default)]
pub struct Released {
    pub leases: Vec<Token>,
    pub blocks: Vec<BlockId>,
}

pub fn is_logged(request: &Request) -> bool {
    use Request::*;
    matches!(
        request,
        AcquireLease(_)
            | ReleaseLease(_)
            | Join(_)
            | MakeDirectory(_)
            | Remove(_)
            | CloseFile(_)
            | SubmitJob(_)
            | FinishJob(_)
    )
}

impl State {
    /// Once true it stays true, so a member that is behind can only delete too little.
    pub fn is_garbage(&self, block: BlockId) -> bool {
        self.leases.has_ended(block.owner) && !self.tree.is_referenced(block)
    }

    /// Returns the encoded reply. A retried request changes nothing, and gets the first reply.
    pub fn apply(&mut self, command: &Command, released: &mut Released) -> ByteBuf {
        let now = command.unix_ms;
        let envelope = match wire::decode_request(&command.request) {
            Ok(envelope) => envelope,
            Err(error) => return wire::encode_reply(Err(error)).into(),
        };
        let id = envelope.id.map(|id| (id.client, id.sequence));
        if let Some(reply) = id.and_then(|id| self.replies.get(&id)) {
            return reply.clone();
        }
        while let Some((_, old)) = self.reply_ages.pop_front_if(|(answered, _)| *answered + REPLY_MEMORY_MS < now) {
            self.replies.remove(&old);
        }
        let reply = ByteBuf::from(wire::encode_reply(self.change(envelope, now, released)));
        if let Some(id) = id {
            self.replies.insert(id, reply.clone());
            self.reply_ages.push_back((now, id));
        }
        reply
    }

    fn change(&mut self, envelope: wire::RequestEnvelope, now: u64, released: &mut Released) -> Result<Reply> {
        let fences: Vec<_> = envelope.fences.into_iter().flatten().map(Token).collect();
        self.check_fences(&fences)?;
        match envelope.request {
            Request::Found(found) if self.history == 0 => {
                (self.history, self.leases) = (found.history, Leases::new(found.incarnation));
            }
            Request::Found(_) => {}
            Request::AcquireLease(acquire) => return Ok(wire::Lease { token: self.acquire(&acquire)?.0 }.into()),
            Request::ReleaseLease(release) => self.end_lease(Token(release.token), released),
            Request::Join(join) => return self.join(*join, released).map(Into::into),
            Request::MakeDirectory(make) => self.tree.make_directory(&TreePath::parse(&make.path)?, now)?,
            Request::Remove(remove) => {
                released.blocks = self.tree.remove(&TreePath::parse(&remove.path)?, remove.recursive, now)?;
            }
            Request::CloseFile(close) => {
                self.publish(Token(close.lease), &close.destination, &[*close.part], now, released)?;
                self.end_lease(Token(close.lease), released);
            }
            Request::SubmitJob(submit) => self.submit(*submit, fences)?,
            Request::FinishJob(finish) => self.finish(*finish, now, released)?,
            other => return Err(wire::unsupported(&other)),
        }
        Ok(().into())
    }

    fn check_fences(&self, fences: &[Token]) -> Result<()> {
        fences.iter().try_for_each(|&fence| self.leases.check(fence))
    }

    fn acquire(&mut self, acquire: &wire::AcquireLease) -> Result<Token> {
        match (acquire.parent, acquire.name.as_deref(), acquire.term_ms) {
            (0, None, term_ms @ 1..) => Ok(self.leases.open_session(Duration::from_millis(term_ms))),
            (parent @ 1.., name, 0) => self.leases.grant(Token(parent), name),
            _ => Err(ErrorKind::Invalid.because("a session has a term and no name; any other lease has a parent")),
        }
    }

    fn end_lease(&mut self, token: Token, released: &mut Released) {
        for token in self.leases.end(token) {
            released.blocks.extend(self.tree.unpin(self.jobs.lease_ended(token)));
            released.leases.push(token);
        }
    }

    fn join(&mut self, join: wire::Join, released: &mut Released) -> Result<wire::Joined> {
        if join.history != 0 && join.history != self.history {
            return Err(ErrorKind::Conflict.because(
                "its data belongs to another cluster, or to a control plane whose own data is gone; nothing was deleted",
            ));
        }
        let (node, session) = (NodeId(join.node.id), Token(join.session));
        if let Some(earlier) = self.nodes.join(&self.leases, node, Member { session, description: Kept::new(join) })? {
            self.end_lease(earlier, released);
        }
        Ok(wire::Joined { history: self.history })
    }

    pub fn check_destination<'a>(&self, destination: &'a wire::Destination) -> Result<TreePath<'a>> {
        let path = TreePath::parse(&destination.path)?;
        if !(1..=REPLICAS_MAX).contains(&destination.replicas) {
            return Err(ErrorKind::Invalid.because(format!("a file has from 1 to {REPLICAS_MAX} replicas")));
        }
        if destination.is_directory {
            TreePath::parse(&path.join(&part_name(0)).to_string())?;
            self.tree.check_put_parts(&path)?;
        } else {
            self.tree.check_put_file(&path, destination.replace)?;
        }
        Ok(path)
    }

    /// Makes the blocks written under `owner` into one file, or into a file per part.
    fn publish(
        &mut self,
        owner: Token,
        to: &wire::Destination,
        parts: &[wire::Part],
        now: u64,
        released: &mut Released,
    ) -> Result<()> {
        self.leases.check(owner)?;
        let path = self.check_destination(to)?;
        if parts.iter().flat_map(|part| &part.blocks).any(|block| block.name.owner != owner.0 || block.length == 0) {
            return Err(
                ErrorKind::Invalid.because(format!("{path}: a block is empty, or was written under another lease"))
            );
        }
        let file = |parts: &[wire::Part]| {
            let blocks = parts.iter().flat_map(|part| &part.blocks);
            let blocks = blocks.map(|block| FileBlock { id: block.name.into(), length: block.length }).collect();
            File { blocks, replicas: to.replicas, modified_unix_ms: now }
        };
        if to.is_directory {
            return self.tree.put_parts(&path, (0..).map(part_name).zip(parts.chunks(1).map(file)).collect(), now);
        }
        released.blocks.extend(self.tree.put_file(&path, file(parts), to.replace, now)?);
        Ok(())
    }

    fn submit(&mut self, mut submit: wire::SubmitJob, fences: Vec<Token>) -> Result<()> {
        let job = Token(submit.lease);
        self.leases.check(job)?;
        submit.plan.destination.iter().try_for_each(|destination| self.check_destination(destination).map(drop))?;
        let inputs: Vec<BlockId> = submit.inputs.drain(..).map(Into::into).collect();
        if inputs.iter().any(|&block| block.owner != job && !self.tree.is_referenced(block)) {
            return Err(
                ErrorKind::NotFound.because("an input was removed or replaced while the job was being submitted")
            );
        }
        self.jobs.start(job, submit, inputs.clone(), fences)?;
        self.tree.pin(inputs);
        Ok(())
    }

    /// Publishing the output and marking success are this one change.
    fn finish(&mut self, finish: wire::FinishJob, now: u64, released: &mut Released) -> Result<()> {
        let job = Token(finish.job);
        let (plan, fences) = self.jobs.running(job)?;
        let outcome = finish.failure.map_or(Ok(()), |failure| Err((*failure).into())).and_then(|()| {
            self.check_fences(&fences)?;
            plan.destination
                .map_or(Ok(()), |destination| self.publish(job, &destination, &finish.output, now, released))
        });
        self.jobs.finish(job, outcome);
        Ok(())
    }
}
