//! The control plane through its requests, and its stores through openraft's own suite.

use crate::database::{Change, Database};
use crate::log_store::LogStore;
use crate::raft::{Types, encode};
use crate::state_machine::{Knowledge, StateMachine};
use crate::{ControlPlane, Settings};
use openraft::testing::log::{StoreBuilder, Suite};
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{self, IsRequest, Request};
use shardmill_rpc::{Network, Secret};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{path::Path, sync::Arc};

struct Member {
    plane: Arc<ControlPlane>,
    beats: AtomicU64,
}

impl Member {
    async fn start(directory: Option<&Path>) -> Self {
        let (address, founders, network) = ("here".into(), vec!["here".into()], Network::in_process());
        let settings =
            Settings { directory: directory.map(Into::into), address, founders, secret: Secret::random(), network };
        Self { plane: ControlPlane::start(settings).await.unwrap(), beats: AtomicU64::new(0) }
    }

    async fn send(&self, request: impl Into<Request>, envelope: wire::RequestEnvelope) -> Result<wire::Reply> {
        self.plane.handle(wire::RequestEnvelope { request: request.into(), ..envelope }).await
    }

    async fn call<R: IsRequest>(&self, request: R) -> Result<R::Reply> {
        self.send(request, <_>::default()).await?.try_into()
    }

    async fn session(&self) -> u64 {
        self.call(wire::AcquireLease { parent: 0, term_ms: 60_000 }).await.unwrap().token
    }

    /// Joins a node, and returns its session.
    async fn node(&self) -> u64 {
        let node = Box::new(wire::Node { id: 7, shards: 1, disks: vec![wire::Disk::default()], ..<_>::default() });
        let session = self.session().await;
        self.call(wire::Join { node, session, history: 0 }).await.unwrap();
        self.report(session, &[]).await;
        session
    }

    fn beat(&self, session: u64) -> wire::Heartbeat {
        wire::Heartbeat { node: 7, session, sequence: self.beats.fetch_add(1, Relaxed), ..<_>::default() }
    }

    /// The node says that it holds `blocks`, and gets back those that it should delete.
    async fn report(&self, session: u64, blocks: &[wire::BlockName]) -> Vec<wire::BlockName> {
        let replicas = blocks.iter().map(|&block| wire::Replica { block, length: 5, ..<_>::default() }).collect();
        let report = wire::Heartbeat { report_begins: true, report_ends: true, replicas, ..self.beat(session) };
        let mut deletes = self.call(report).await.unwrap().delete;
        while self.heal() {}
        let beat = self.beat(session);
        let orders = self.call(beat.clone()).await.unwrap();
        assert_eq!(self.call(beat).await.unwrap(), orders, "a retry gets the same orders");
        deletes.extend(orders.delete);
        deletes.iter().map(|deletion| deletion.block).collect()
    }

    fn heal(&self) -> bool {
        let Knowledge { state, soft, .. } = &mut *self.plane.machine.lock();
        soft.as_mut().unwrap().healer.work(state, std::time::Instant::now())
    }

    async fn allocate(&self, owner: u64) -> wire::BlockName {
        self.call(wire::AllocateBlock { owner, replicas: 1, ..<_>::default() }).await.unwrap().name
    }
}

fn close(name: wire::BlockName, path: &str) -> wire::CloseFile {
    let layout = wire::Layout { replicas: 1, ..<_>::default() };
    let destination = Box::new(wire::Destination { path: path.into(), layout, ..<_>::default() });
    let part = Box::new(wire::Part { blocks: vec![wire::Block { name, length: 5, ..<_>::default() }] });
    wire::CloseFile { lease: name.owner, keep_lease: false, destination, part }
}

#[tokio::test]
async fn a_retried_change_takes_effect_once_with_the_first_answer() {
    let member = Member::start(None).await;
    let [file, job] = [member.session().await, member.session().await];
    let id = |sequence, answered_below| wire::RequestEnvelope {
        id: Some(wire::RequestId { client: 1, sequence }),
        answered_below,
        ..<_>::default()
    };
    let changes: [Request; 5] = [
        close(wire::BlockName { owner: file, serial: 1 }, "/a").into(),
        wire::Rename { from: "/a".into(), to: "/b".into(), replace: false }.into(),
        wire::Remove { path: "/b".into(), ..<_>::default() }.into(),
        wire::SubmitJob { lease: job, ..<_>::default() }.into(),
        wire::FinishJob { job, ..<_>::default() }.into(),
    ];
    for (change, sequence) in changes.iter().zip((1..).step_by(2)) {
        for _ in 0..2 {
            member.send(change.clone(), id(sequence, sequence)).await.unwrap();
        }
        assert!(member.send(change.clone(), id(sequence + 1, sequence)).await.is_err(), "{change:?} is no retry");
    }
    let late = member.send(wire::MakeDirectory { path: "/late".into() }, id(2, 1)).await;
    assert_eq!(late.unwrap_err().kind, ErrorKind::Cancelled);
}

#[tokio::test]
async fn a_change_under_an_ended_fence_or_a_jobs_credential_is_refused() {
    let member = Member::start(None).await;
    let token = member.session().await;
    let fenced = wire::RequestEnvelope { fences: Some(vec![token]), ..<_>::default() };
    member.send(wire::MakeDirectory { path: "/a".into() }, fenced.clone()).await.unwrap();
    member.call(wire::ReleaseLease { token }).await.unwrap();
    assert_eq!(
        member.send(wire::MakeDirectory { path: "/b".into() }, fenced).await.unwrap_err().kind,
        ErrorKind::Fenced
    );
    let of_a_job = wire::RequestEnvelope {
        principal: Some(shardmill_rpc::Credential::of_job(shardmill_base::Token(member.session().await))),
        ..<_>::default()
    };
    assert_eq!(member.send(wire::ReadBackup::default(), of_a_job).await.unwrap_err().kind, ErrorKind::Denied);
}

#[tokio::test]
async fn a_block_is_deleted_only_when_no_writer_file_trash_or_job_owns_it() {
    let member = Member::start(None).await;
    let (node, writer, job) = (member.node().await, member.session().await, member.session().await);
    let [kept, unused] = [member.allocate(writer).await, member.allocate(writer).await];
    let deletes = async || {
        let mut deletes = member.report(node, &[kept, unused, wire::BlockName { owner: writer, serial: 1 }]).await;
        deletes.sort();
        deletes
    };
    assert_eq!(deletes().await, []);
    member.call(close(kept, "/a")).await.unwrap();
    assert_eq!(deletes().await, [unused]);
    member.call(wire::Remove { path: "/a".into(), ..<_>::default() }).await.unwrap();
    member.call(wire::EmptyTrash { age_ms: 60_000 }).await.unwrap();
    assert_eq!(deletes().await, [unused]);
    member.call(wire::SubmitJob { lease: job, plan: <_>::default(), inputs: vec![kept], proofs: None }).await.unwrap();
    member.call(wire::EmptyTrash { age_ms: 0 }).await.unwrap();
    assert_eq!(deletes().await, [unused]);
    member.call(wire::ReleaseLease { token: job }).await.unwrap();
    assert_eq!(deletes().await, [kept, unused]);
    assert_eq!(member.call(wire::GetJob { job }).await.unwrap().failure.unwrap().kind, ErrorKind::Cancelled as u8);
}

#[tokio::test]
async fn a_restart_after_any_step_of_a_snapshot_keeps_files_and_reuses_no_block_id() {
    let (directory, mut serials) = (tempfile::tempdir().unwrap(), std::collections::BTreeSet::new());
    let draft = directory.path().join("snapshot.new");
    for run in 0..6 {
        let member = Member::start(Some(directory.path())).await;
        member.node().await;
        let block = member.allocate(member.session().await).await;
        member.call(close(block, &format!("/{run}"))).await.unwrap();
        assert!(serials.insert(block.serial) && member.call(wire::GetStatus {}).await.unwrap().files == run + 1);
        match run {
            0 => std::fs::write(&draft, "torn").unwrap(),
            1 => member.plane.machine.prepare_snapshot().await.unwrap(),
            2 | 4 => {
                member.plane.take_snapshot().await.unwrap();
                let last = member.plane.machine.freeze().0.last_log_id.unwrap();
                member.plane.raft.wait(None).snapshot(last, "it is taken").await.unwrap();
                member.plane.raft.trigger().purge_log(last.index).await.unwrap();
                member.plane.raft.wait(None).purged(Some(last), "the log is dropped").await.unwrap();
            }
            _ => {
                std::os::unix::fs::symlink("/dev/full", &draft).unwrap();
                assert_eq!(member.plane.take_snapshot().await.unwrap_err().kind, ErrorKind::NoSpace);
                member.call(wire::MakeDirectory { path: "/still-serving".into() }).await.unwrap();
            }
        }
        drop(member);
        // Raft's tasks let go of the database a moment after it stops.
        while redb::Database::open(directory.path().join(crate::DATABASE_FILE)).is_err() {
            tokio::task::yield_now().await;
        }
    }
}

#[tokio::test]
async fn a_log_of_a_later_version_is_refused_by_name() {
    let directory = tempfile::tempdir().unwrap();
    Database::open(Some(directory.path())).await.unwrap().change(Change::Set("format", encode(&9))).await.unwrap();
    while redb::Database::open(directory.path().join(crate::DATABASE_FILE)).is_err() {
        tokio::task::yield_now().await;
    }
    assert!(LogStore::open(Some(directory.path())).await.err().unwrap().to_string().contains("format version 9"));
}

struct InMemory;

impl StoreBuilder<Types, LogStore, StateMachine> for InMemory {
    async fn build(&self) -> Result<((), LogStore, StateMachine), openraft::StorageError<Types>> {
        Ok(((), LogStore::open(None).await.unwrap(), StateMachine::open(None).await.unwrap()))
    }
}

#[tokio::test]
async fn the_stores_pass_openrafts_suite() {
    Suite::test_all(InMemory).await.unwrap();
}
