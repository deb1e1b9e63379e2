//! The namespace, and opening and closing files in it.

use crate::{BlockWriter, FileReader, WriteOptions};
use shardmill_base::{NodeId, Result};
use shardmill_rpc::wire;
use shardmill_session::{Control, Lease};

/// A handle to a cluster's files. Clones share its connections.
#[derive(Clone)]
pub struct Client {
    pub(crate) control: Control,
    /// The node on this machine, whose replicas come first.
    pub(crate) near: NodeId,
}

/// A file being written. It appears at [`Self::close`]; dropped before that, it leaves nothing.
pub struct FileWriter {
    control: Control,
    lease: Lease,
    destination: Box<wire::Destination>,
    blocks: BlockWriter,
}

impl Client {
    pub fn new(control: Control) -> Self {
        Self { control, near: NodeId::default() }
    }

    pub fn near(self, node: NodeId) -> Self {
        Self { near: node, ..self }
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// A file or directory, with a file's blocks and their places.
    pub async fn stat(&self, path: &str) -> Result<wire::Entry> {
        self.control.call(wire::Stat { path: path.into(), with_blocks: true }).await
    }

    /// A directory's entries in byte order, or a file's own.
    pub async fn list(&self, path: &str, with_blocks: bool) -> Result<Vec<wire::Entry>> {
        let mut entries = Vec::<wire::Entry>::new();
        loop {
            let after = entries.last().and_then(|entry| entry.path.rsplit('/').next()).unwrap_or_default().into();
            let mut page = self.control.call(wire::List { path: path.into(), after, with_blocks }).await?;
            entries.append(&mut page.entries);
            if !page.more {
                return Ok(entries);
            }
        }
    }

    /// Everything below `path` that `keep` accepts, depth first. A directory that it rejects is not entered.
    pub async fn walk(
        &self,
        path: &str,
        with_blocks: bool,
        keep: impl Fn(&wire::Entry) -> bool,
    ) -> Result<Vec<wire::Entry>> {
        let (mut found, mut unvisited) = (Vec::new(), self.list(path, with_blocks).await?);
        unvisited.reverse();
        while let Some(entry) = unvisited.pop() {
            if keep(&entry) {
                if entry.is_directory {
                    unvisited.extend(self.list(&entry.path, with_blocks).await?.into_iter().rev());
                }
                found.push(entry);
            }
        }
        Ok(found)
    }

    /// Creates parents too.
    pub async fn make_directory(&self, path: &str) -> Result<()> {
        self.control.call(wire::MakeDirectory { path: path.into() }).await.map(drop)
    }

    pub async fn remove(&self, path: &str, recursive: bool) -> Result<()> {
        self.control.call(wire::Remove { path: path.into(), recursive }).await.map(drop)
    }

    pub async fn open(&self, path: &str) -> Result<FileReader> {
        FileReader::of_entry(self.clone(), self.stat(path).await?)
    }

    /// Starts a file. Missing parent directories are created when it closes.
    pub async fn create(&self, path: &str, options: WriteOptions) -> Result<FileWriter> {
        let WriteOptions { replace, replicas, .. } = options;
        let destination = Box::new(wire::Destination { path: path.into(), is_directory: false, replace, replicas });
        // Checked again at close. This one saves an upload that could only fail.
        self.control.call(wire::CheckDestination { destination: destination.clone() }).await?;
        let lease = self.control.lease(None).await?;
        let blocks = BlockWriter::new(self.clone(), lease.token(), options)?;
        Ok(FileWriter { control: self.control.clone(), lease, destination, blocks })
    }
}

impl FileWriter {
    /// Takes the file's bytes.
    pub fn blocks(&mut self) -> &mut BlockWriter {
        &mut self.blocks
    }

    /// Returns once every block is synced on its replicas and the file's name is committed.
    pub async fn close(self) -> Result<()> {
        let part = Box::new(self.blocks.finish().await?);
        self.control.call(wire::CloseFile { lease: self.lease.token().0, destination: self.destination, part }).await?;
        self.lease.ended();
        Ok(())
    }
}
