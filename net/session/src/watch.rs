//! Watches: the present view of a value, and then each later one that the reader is quick enough to see.

use crate::session::Session;
use crate::{Control, View};
use futures::stream::{BoxStream, Stream, StreamExt};
use shardmill_base::{Result, Token};
use shardmill_rpc::wire;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

/// Gives the present view first. Changes that come faster than it is read are merged, so it may skip a state, but it
/// never goes back and never misses the last. It outlasts outages, new leaders and new sessions, until it is dropped.
pub struct Watch(BoxStream<'static, Result<View>>);

struct Watcher {
    control: Control,
    request: wire::WatchValue,
    /// The one that the leader may know the watch under.
    session: Option<Arc<Session>>,
}

impl Control {
    /// Watches a value, which need not exist.
    pub fn watch(&self, path: &str) -> Watch {
        Watch::new(self, path, false)
    }

    /// Watches a value and its children, with their data. Each view is of one moment.
    pub fn watch_children(&self, path: &str) -> Watch {
        Watch::new(self, path, true)
    }

    /// Watches the nodes that are up: one child each, named by its id, with its `address`, `rack` and `pool` as JSON.
    pub fn watch_nodes(&self) -> Watch {
        self.watch_children(&format!("{}/nodes", shardmill_base::limits::RESERVED_VALUES))
    }
}

impl Watch {
    fn new(control: &Control, path: &str, with_children: bool) -> Self {
        let read = Box::new(wire::ReadValue { path: path.into(), with_children });
        let request = wire::WatchValue { read, session: 0, watch: control.next_number(), seen: None };
        let watcher = Watcher { control: control.clone(), request, session: None };
        Self(futures::stream::unfold(watcher, async |mut watcher| Some((watcher.next().await, watcher))).boxed())
    }

    /// The next view. Nothing is lost if the future is dropped.
    pub async fn changed(&mut self) -> Result<View> {
        self.0.next().await.expect("a watch never ends")
    }
}

impl Stream for Watch {
    type Item = Result<View>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl Watcher {
    async fn next(&mut self) -> Result<View> {
        loop {
            match self.ask().await {
                Ok(view) if self.request.seen.replace(view.stamp).is_some_and(|it| it.shows_same_as(view.stamp)) => {}
                Ok(view) => return Ok(view),
                Err(error) => {
                    if !self.control.has_answered() || !self.control.can_outlast(self.session.as_deref(), &error).await
                    {
                        return Err(error);
                    }
                    tracing::debug!(%error, path = self.request.read.path, "a watch tries again");
                }
            }
        }
    }

    async fn ask(&mut self) -> Result<View> {
        let Token(session) = self.session.insert(self.control.live_session().await?.0).token;
        self.control.call_and_wait(wire::WatchValue { session, ..self.request.clone() }).await
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some(session) = &self.session {
            let (control, watch) = (self.control.clone().unfenced(), self.request.watch);
            let unwatch = wire::Unwatch { session: session.token.0, watch };
            self.control.runtime().spawn(async move { control.call(unwatch).await });
        }
    }
}
