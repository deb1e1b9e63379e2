//! Applies committed entries to the state in memory, and takes and installs its snapshots.

use crate::log_store::LogStore;
use crate::raft::{Types, decode, encode};
use crate::soft_state::SoftState;
use crate::state::State;
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership};
use serde_bytes::ByteBuf;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

/// Everything that a member knows.
#[derive(Default)]
pub struct Knowledge {
    pub state: State,
    pub soft: SoftState,
    applied: Option<LogIdOf<Types>>,
    members: StoredMembershipOf<Types>,
}

#[derive(Clone)]
pub struct StateMachine {
    knowledge: Arc<Mutex<Knowledge>>,
    store: LogStore,
}

impl StateMachine {
    /// Starts from the stored snapshot. Raft replays the entries after it.
    pub async fn open(store: LogStore) -> io::Result<Self> {
        let mut machine = Self { knowledge: Arc::default(), store };
        if let Some(Snapshot { meta, snapshot }) = machine.get_current_snapshot().await? {
            machine.load(&meta, &snapshot)?;
        }
        Ok(machine)
    }

    pub fn lock(&self) -> MutexGuard<'_, Knowledge> {
        self.knowledge.lock().unwrap()
    }

    fn load(&self, meta: &SnapshotMetaOf<Types>, snapshot: &[u8]) -> io::Result<()> {
        let (applied, members) = (meta.last_log_id, meta.last_membership.clone());
        *self.lock() = Knowledge { state: decode(snapshot)?, soft: SoftState::default(), applied, members };
        Ok(())
    }

    async fn save(&self, meta: &SnapshotMetaOf<Types>, snapshot: &[u8]) -> io::Result<()> {
        self.store.set("snapshot", encode(&(meta, serde_bytes::Bytes::new(snapshot)))).await
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Vec<u8>>> {
        let (meta, snapshot) = {
            let known = self.lock();
            (SnapshotMeta { last_log_id: known.applied, last_membership: known.members.clone() }, encode(&known.state))
        };
        self.save(&meta, &snapshot).await?;
        Ok(Snapshot { meta, snapshot })
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let known = self.lock();
        Ok((known.applied, known.members.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let known = &mut *self.lock();
            known.applied = Some(entry.log_id);
            let mut reply = ByteBuf::new();
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(members) => known.members = StoredMembership::new(known.applied, members),
                EntryPayload::Normal(command) => {
                    let mut released = <_>::default();
                    reply = known.state.apply(&command, &mut released);
                    known.soft.collect_garbage(&known.state, released);
                }
            }
            if let Some(responder) = responder {
                responder.send(reply);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, snapshot: Vec<u8>) -> io::Result<()> {
        self.save(meta, &snapshot).await?;
        self.load(meta, &snapshot)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Vec<u8>>>> {
        Ok(self
            .store
            .get("snapshot")?
            .map(|(meta, snapshot): (_, ByteBuf)| Snapshot { meta, snapshot: snapshot.into_vec() }))
    }
}
