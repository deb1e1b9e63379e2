//! The handle to a cluster's files, and the changes to the namespace. Each change is atomic.

use crate::nodes::Nodes;
use crate::{FileReader, small_files::SmallFiles};
use shardmill_base::Result;
use shardmill_rpc::wire::{self, Entry, IsRequest};
use shardmill_session::{ClusterFile, Control};
use std::sync::Arc;

/// A handle to a cluster's files. Clones share its connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) control: Control,
    pub(crate) nodes: Arc<Nodes>,
    pub(crate) small_files: Arc<SmallFiles>,
}

/// How [`Client::remove`] goes about it. By default it takes a file or an empty directory, into the trash.
#[derive(Clone, Copy, Debug, Default)]
pub struct Removal {
    pub recursive: bool,
    pub skip_trash: bool,
}

/// How [`Client::join`] goes about it. By default the sources stay, and the result is new and has the present time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Joining {
    pub replace: bool,
    pub remove_sources: bool,
    /// The result gets the first source's time.
    pub keep_time: bool,
}

impl Client {
    /// Must be called within a tokio runtime, which then carries the connections.
    pub fn connect(file: &ClusterFile) -> Self {
        Self::new(Control::connect(file))
    }

    pub fn new(control: Control) -> Self {
        Self { control, nodes: Arc::default(), small_files: Arc::default() }
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    async fn change<R: IsRequest + Clone>(&self, request: R) -> Result<()> {
        self.control.call(request).await.map(drop)
    }

    /// A file or directory.
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.control.call(wire::Stat { path: path.into(), with_blocks: false }).await
    }

    /// Like [`Self::stat`], with a file's blocks and their places.
    pub async fn locate(&self, path: &str) -> Result<Entry> {
        self.control.call(wire::Stat { path: path.into(), with_blocks: true }).await
    }

    /// The file as it is now. If it is replaced, or removed for good, reads give its old bytes or an error.
    pub async fn open(&self, path: &str) -> Result<FileReader> {
        FileReader::of_entry(self.clone(), self.locate(path).await?)
    }

    /// Creates parents too.
    pub async fn make_directory(&self, path: &str) -> Result<()> {
        self.change(wire::MakeDirectory { path: path.into() }).await
    }

    pub async fn remove(&self, path: &str, Removal { recursive, skip_trash }: Removal) -> Result<()> {
        self.change(wire::Remove { path: path.into(), recursive, skip_trash }).await
    }

    /// Moves a file or a tree, and creates the parents of `to`. With `replace`, a file may take another's place.
    pub async fn rename(&self, from: &str, to: &str, replace: bool) -> Result<()> {
        self.change(wire::Rename { from: from.into(), to: to.into(), replace }).await
    }

    /// Makes one file of `sources`, in order, and moves no data. With one source it is a copy.
    pub async fn join(&self, sources: &[impl AsRef<str>], to: &str, joining: Joining) -> Result<()> {
        let (sources, Joining { replace, remove_sources, keep_time }) =
            (sources.iter().map(|it| it.as_ref().into()), joining);
        self.change(wire::Concatenate { sources: sources.collect(), to: to.into(), replace, remove_sources, keep_time })
            .await
    }

    /// Replicas are then added or removed in the background.
    pub async fn set_replicas(&self, path: &str, replicas: u8) -> Result<()> {
        self.change(wire::SetReplicas { path: path.into(), replicas }).await
    }

    /// Limits the bytes below a directory, counting each replica.
    pub async fn set_quota(&self, path: &str, bytes: Option<u64>) -> Result<()> {
        self.change(wire::SetQuota { path: path.into(), bytes }).await
    }

    /// Takes an item out of the trash, to `to` or back to where it was.
    pub async fn restore(&self, id: u64, to: Option<&str>) -> Result<Entry> {
        self.control.call(wire::RestoreTrashed { id, to: to.map(Into::into) }).await
    }

    pub async fn empty_trash(&self) -> Result<()> {
        self.change(wire::EmptyTrash { age_ms: 0 }).await
    }
}
