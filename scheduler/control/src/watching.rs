//! Holds a watch's call until its view differs from the one that the watcher saw.

use crate::ControlPlane;
use crate::state::State;
use shardmill_base::limits::WATCH_WAIT;
use shardmill_base::{Result, Token, TreePath};
use shardmill_rpc::{Answer, Outcome, wire};
use tokio::sync::oneshot;

impl ControlPlane {
    pub(crate) async fn watch(&self, watch: &wire::WatchValue, envelope: &wire::RequestEnvelope) -> Outcome {
        let (path, with_children) = (TreePath::parse(&watch.read.path)?.to_string(), watch.read.with_children);
        let session = Token(watch.session);
        let check = |state: &State| state.check_reader(envelope).and_then(|()| state.leases.check(session));
        // A state that is no older than the last view cannot take the watcher back, so it needs no round of Raft.
        let is_current = |state: &State| {
            watch.seen.is_some_and(|seen| seen.revision <= state.values.stamp("/", false).revision)
                && check(state).is_ok()
        };
        if !self.as_leader(|state, _| Ok(is_current(state)))? {
            self.confirm_lead().await?;
        }
        let (waker, woken) = oneshot::channel();
        let replies = self.as_leader(|state, soft| {
            check(state)?;
            let waits = watch.seen.is_some_and(|seen| seen.shows_same_as(state.values.stamp(&path, with_children)));
            soft.watches.arm(session, watch.watch, (path.clone(), with_children), waits.then_some(waker))
        })?;
        let _ = tokio::time::timeout(WATCH_WAIT, woken).await;
        let bytes = self.as_leader(|state, _| Ok(state.values.view_bytes(&path, with_children)))?;
        let permit = Some(replies.reserve(bytes).await);
        let view = self.as_leader(|state, _| -> Result<_> {
            let stamp = check(state).map(|()| state.values.stamp(&path, with_children))?;
            Ok(match watch.seen.is_some_and(|seen| seen.shows_same_as(stamp)) {
                true => wire::View { stamp, ..<_>::default() },
                false => state.values.view(&path, with_children),
            })
        })?;
        Ok(Answer { permit, ..Answer::new(view) })
    }
}
