//! What a member does unasked: snapshots on each, and on the leader expiry, healing and reaping.

use crate::ControlPlane;
use crate::soft_state::SoftState;
use crate::state_machine::Knowledge;
use openraft::async_runtime::WatchReceiver;
use shardmill_base::limits::TRASH_LIFE;
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_rpc::wire::{self, Request};
use std::time::{Duration, Instant};
use tokio::time::sleep;

const TICK: Duration = Duration::from_millis(100);
/// Between steps of healing, so that requests get their turn at the state.
const HEALING_PAUSE: Duration = Duration::from_millis(1);
/// Members start one after another, so nothing is said of a missing one for this long.
const FOUNDING_PATIENCE: Duration = Duration::from_secs(3);
const TRIM_INTERVAL: Duration = Duration::from_secs(10);
const SNAPSHOT_RETRY: Duration = Duration::from_secs(10);
/// A reign can name 2³² blocks, and a new one begins well before that.
const BLOCKS_PER_REIGN: u32 = 1 << 31;

/// A snapshot or a large report leaves much free memory among the tables' pages.
async fn trim_heap() -> ! {
    loop {
        sleep(TRIM_INTERVAL).await;
        let _ = tokio::task::spawn_blocking(shardmill_base::buffer::trim_heap).await;
    }
}

impl ControlPlane {
    /// Returns only if the member can no longer write its log.
    pub async fn run(&self) -> Error {
        tokio::select! {
            error = self.govern() => error,
            never = self.heal() => never,
            never = self.tidy() => never,
            never = self.take_snapshots() => never,
            never = trim_heap() => never,
        }
    }

    async fn govern(&self) -> Error {
        let (mut last_complaint, started) = (None, Instant::now());
        loop {
            if let Err(error) = self.found_if_new().await
                && started.elapsed() > FOUNDING_PATIENCE
                && last_complaint.replace(error.kind) != Some(error.kind)
            {
                tracing::warn!("{error}");
            }
            self.begin_reign_if_due().await.unwrap_or_else(|error| tracing::debug!(%error, "cannot begin a reign"));
            if let Err(cause) = self.raft.metrics().borrow_watched().running_state.clone() {
                return ErrorKind::Other.because(format!("the control plane has stopped: {cause}"));
            }
            let _ = tokio::time::timeout(TICK, self.raft.server_metrics().changed()).await;
            sleep(HEALING_PAUSE).await;
        }
    }

    /// Once its first entry is applied, a leader knows all that was committed before it.
    pub(crate) async fn begin_reign_if_due(&self) -> Result<()> {
        let term = self.leading_term();
        let is_over = |soft: &mut SoftState| Some(soft.term) != term || soft.blocks_named > BLOCKS_PER_REIGN;
        let (ended, is_due) = {
            let soft = &mut self.machine.lock().soft;
            (soft.take_if(is_over), soft.is_none())
        };
        drop(ended);
        let Some(term) = term.filter(|_| is_due) else { return Ok(()) };
        let random = shardmill_rpc::Secret::random_number;
        let reign = (random() >> 33) as u32;
        self.propose(wire::BeginReign { reign, history: random().max(1) }).await?;
        let Knowledge { state, soft, .. } = &mut *self.machine.lock();
        *soft = (state.lineage.reign() == Some(reign)).then(|| SoftState::new(state, term, Instant::now()));
        tracing::debug!(term, "this member leads");
        Ok(())
    }

    async fn heal(&self) -> ! {
        loop {
            let has_more = {
                let Knowledge { state, soft, .. } = &mut *self.machine.lock();
                soft.as_mut().is_some_and(|soft| soft.healer.work(state, Instant::now()))
            };
            sleep(if has_more { HEALING_PAUSE } else { TICK }).await;
        }
    }

    async fn tidy(&self) -> ! {
        loop {
            [&self.backups, &self.arriving].iter().for_each(|it| it.lock().unwrap().expire());
            let due = self.changes_due();
            let is_reaping = due.iter().any(|change| matches!(change, Request::Reap(_) | Request::ExpireUpload(_)));
            // One that waits is found due again, and must not keep the clock from ticking.
            let proposed = futures::future::join_all(due.into_iter().map(|change| self.propose(change)));
            let _ = tokio::time::timeout(5 * TICK, proposed).await;
            sleep(if is_reaping { HEALING_PAUSE } else { TICK }).await;
        }
    }

    fn changes_due(&self) -> Vec<Request> {
        let Knowledge { state, soft: Some(soft), .. } = &mut *self.machine.lock() else { return Vec::new() };
        let expired = soft
            .tick(state, Instant::now())
            .into_iter()
            .inspect(|session| tracing::info!(%session, "a session has expired"));
        let mut due: Vec<Request> = expired.map(|session| wire::ReleaseLease { token: session.0 }.into()).collect();
        due.extend(soft.newly_failed_disks(state).into_iter().map(Into::into));
        if !state.is_in_safe_mode {
            let (age_ms, oldest) = (TRASH_LIFE.as_millis() as u64, state.tree.trash_after(0).next());
            let has_expired = oldest.is_some_and(|(_, oldest)| {
                oldest.removed_unix_ms.max(state.restored_unix_ms) + age_ms <= wire::unix_ms()
            });
            due.extend(has_expired.then(|| wire::EmptyTrash { age_ms }.into()));
            due.extend(state.tree.needs_reaping().then(|| wire::Reap {}.into()));
            due.extend(state.tree.has_expired_upload(wire::unix_ms()).then(|| wire::ExpireUpload {}.into()));
        }
        due
    }

    async fn take_snapshots(&self) -> ! {
        loop {
            sleep(TICK).await;
            if self.machine.is_snapshot_due()
                && let Err(error) = self.take_snapshot().await
            {
                tracing::warn!(%error, "cannot take a snapshot, so the log grows until one can be taken");
                sleep(SNAPSHOT_RETRY).await;
            }
        }
    }

    /// Saves the state, and lets Raft drop the log before it.
    pub async fn take_snapshot(&self) -> Result<()> {
        self.machine.prepare_snapshot().await?;
        self.raft.trigger().snapshot().await.map_err(crate::raft::unavailable)
    }
}
