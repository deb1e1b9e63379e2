//! Groups: servers join, partitions are dealt out among them, and clients are told who has which.

mod member;
mod policy;
mod view;

pub use member::{Candidate, Member, Partition};
pub use policy::{Assignment, Policy, Server};
pub use view::{GroupView, Owner};

use crate::{Change, Control};
use futures::{Stream, StreamExt};
use shardmill_base::Result;
use view::Settings;

const GROUPS: &str = "/groups";

/// A handle to a group, which need not exist yet.
#[derive(Clone)]
pub struct Group {
    control: Control,
    path: String,
}

impl Control {
    /// A name that starts with `/` is the group's path in the tree of values. Any other is below `/groups`.
    pub fn group(&self, name: &str) -> Result<Group> {
        Ok(Group { control: self.clone(), path: crate::lock::path_of(GROUPS, name)? })
    }
}

impl Group {
    pub fn path(&self) -> &str {
        &self.path
    }

    fn settings(&self, partitions: u32, policy: Policy) -> Result<Change> {
        let settings = Settings { partitions, policy };
        settings.check().and_then(|()| Change::set_json(&self.path, &settings))
    }

    /// A `Conflict` if it exists.
    pub async fn create(&self, partitions: u32, policy: Policy) -> Result<()> {
        self.control.change(self.settings(partitions, policy)?.if_version(0)).await.map(drop)
    }

    /// Creates it, or changes its settings while its servers go on.
    pub async fn configure(&self, partitions: u32, policy: Policy) -> Result<()> {
        self.control.change(self.settings(partitions, policy)?).await.map(drop)
    }

    /// A `Conflict` while it has servers.
    pub async fn remove(&self) -> Result<()> {
        self.view().await?;
        self.control.delete_tree(&self.path).await
    }

    pub async fn view(&self) -> Result<GroupView> {
        GroupView::of(&self.path, self.control.view(&self.path, true).await?)
    }

    /// The present view, and later ones as a [`crate::Watch`] gives them.
    pub fn watch(&self) -> impl Stream<Item = Result<GroupView>> + Send + Unpin + use<> {
        let path = self.path.clone();
        self.control.watch_children(&path).map(move |view| GroupView::of(&path, view?))
    }
}
