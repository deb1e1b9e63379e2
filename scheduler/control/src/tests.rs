//! The control plane through its requests, and its stores through openraft's own suite.

use crate::ControlPlane;
use crate::log_store::LogStore;
use crate::raft::Types;
use crate::state_machine::StateMachine;
use openraft::testing::log::{StoreBuilder, Suite};
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::Secret;
use shardmill_rpc::wire::{self, IsRequest};
use std::{path::Path, sync::Arc};

struct Member(Arc<ControlPlane>);

impl Member {
    async fn start(path: Option<&Path>) -> Self {
        Self(ControlPlane::start(path, "here", Secret::random()).await.unwrap())
    }

    async fn send<R: IsRequest>(&self, request: R, envelope: wire::RequestEnvelope) -> Result<R::Reply> {
        self.0.handle(wire::RequestEnvelope { request: request.into(), ..envelope }).await?.try_into()
    }

    async fn call<R: IsRequest>(&self, request: R) -> Result<R::Reply> {
        self.send(request, <_>::default()).await
    }

    async fn session(&self) -> u64 {
        self.call(wire::AcquireLease { name: None, parent: 0, term_ms: 60_000 }).await.unwrap().token
    }

    /// Joins a node, and returns its first heartbeat.
    async fn node(&self) -> wire::Heartbeat {
        let (session, node) = (self.session().await, Box::new(wire::Node { id: 7, shards: 1, ..<_>::default() }));
        self.call(wire::Join { node, session, history: 0 }).await.unwrap();
        wire::Heartbeat { node: 7, session, report_begins: true, report_ends: true, ..<_>::default() }
    }

    async fn deletes(&self, beat: &wire::Heartbeat) -> Vec<wire::BlockName> {
        self.call(beat.clone()).await.unwrap().delete.iter().map(|replica| replica.block).collect()
    }
}

fn close(lease: u64, path: &str) -> wire::CloseFile {
    let destination = Box::new(wire::Destination { path: path.into(), replicas: 1, ..<_>::default() });
    let block = wire::Block { name: wire::BlockName { owner: lease, serial: 1 }, length: 5, ..<_>::default() };
    wire::CloseFile { lease, destination, part: Box::new(wire::Part { blocks: vec![block] }) }
}

#[tokio::test]
async fn a_retried_change_takes_effect_once_with_the_first_answer() {
    let member = Member::start(None).await;
    let request = close(member.session().await, "/a");
    let id = |sequence| wire::RequestEnvelope { id: Some(wire::RequestId { client: 1, sequence }), ..<_>::default() };
    member.send(request.clone(), id(1)).await.unwrap();
    member.send(request.clone(), id(1)).await.unwrap();
    assert_eq!(member.send(request, id(2)).await.unwrap_err().kind, ErrorKind::Fenced);
}

#[tokio::test]
async fn a_change_under_an_ended_fence_is_refused() {
    let member = Member::start(None).await;
    let token = member.session().await;
    let fenced = wire::RequestEnvelope { fences: Some(vec![token]), ..<_>::default() };
    member.send(wire::MakeDirectory { path: "/a".into() }, fenced.clone()).await.unwrap();
    member.call(wire::ReleaseLease { token }).await.unwrap();
    assert_eq!(
        member.send(wire::MakeDirectory { path: "/b".into() }, fenced).await.unwrap_err().kind,
        ErrorKind::Fenced
    );
}

#[tokio::test]
async fn a_block_is_deleted_only_when_no_writer_file_or_job_owns_it() {
    let member = Member::start(None).await;
    let (mut beat, writer, job) = (member.node().await, member.session().await, member.session().await);
    let [kept, unused, stranger] =
        [(writer, 1), (writer, 2), (writer + 99, 1)].map(|(owner, serial)| wire::BlockName { owner, serial });
    beat.replicas = [kept, unused, stranger].map(|block| wire::Replica { block, length: 5, shard: 0 }).into();
    assert_eq!(member.deletes(&beat).await, []);
    member.call(close(writer, "/a")).await.unwrap();
    assert_eq!(member.deletes(&beat).await, [unused]);
    member.call(wire::SubmitJob { lease: job, plan: <_>::default(), inputs: vec![kept] }).await.unwrap();
    member.call(wire::Remove { path: "/a".into(), recursive: false }).await.unwrap();
    assert_eq!(member.deletes(&beat).await, [unused]);
    member.call(wire::ReleaseLease { token: job }).await.unwrap();
    assert_eq!(member.deletes(&beat).await, [kept, unused]);
    assert_eq!(member.call(wire::GetJob { job }).await.unwrap().failure.unwrap().kind, ErrorKind::Cancelled as u8);
}

#[tokio::test]
async fn a_restart_from_a_snapshot_and_a_log_keeps_files_and_reuses_no_block_id() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mut serials) = (directory.path().join("raft"), Vec::new());
    for run in 0..3 {
        let member = Member::start(Some(&path)).await;
        let (beat, owner) = (member.node().await, member.session().await);
        member.call(beat).await.unwrap();
        serials
            .push(member.call(wire::AllocateBlock { owner, replicas: 1, ..<_>::default() }).await.unwrap().name.serial);
        member.call(close(owner, &format!("/{run}"))).await.unwrap();
        assert_eq!(member.call(wire::GetStatus {}).await.unwrap().files, run + 1);
        if run == 0 {
            member.0.raft.trigger().snapshot().await.unwrap();
            member.0.raft.wait(None).metrics(|metrics| metrics.snapshot.is_some(), "snapshot").await.unwrap();
        }
        drop(member);
        // Raft's tasks let go of the database a moment after it stops.
        while LogStore::open(Some(&path)).await.is_err() {
            tokio::task::yield_now().await;
        }
    }
    assert!(serials.is_sorted_by(|a, b| a < b), "{serials:?}");
}

struct InMemory;

impl StoreBuilder<Types, LogStore, StateMachine> for InMemory {
    async fn build(&self) -> Result<((), LogStore, StateMachine), openraft::StorageError<Types>> {
        let log = LogStore::open(None).await.unwrap();
        Ok(((), log.clone(), StateMachine::open(log).await.unwrap()))
    }
}

#[tokio::test]
async fn the_stores_pass_openrafts_suite() {
    Suite::test_all(InMemory).await.unwrap();
}
