//! Clients for a cluster's files and shuffles, and the local files that stand at either end of a transfer.
//!
//! [`Client`] is async, on tokio. [`blocking::Client`] needs no runtime, and gives `std::io` readers and writers.
//!
//! ```no_run
//! # async fn example() -> shardmill_client::Result<()> {
//! use shardmill_client::{Client, ClusterFile, WriteOptions};
//!
//! let client = Client::connect(&ClusterFile::load("cluster.toml".as_ref())?);
//! let mut file = client.create("/greeting", WriteOptions::default()).await?;
//! file.write(b"hello\n").await?;
//! file.close().await?;
//!
//! assert_eq!(client.open("/greeting").await?.read_range(1..4).await?, b"ell");
//! # Ok(()) }
//! ```

mod block_sender;
pub mod blocking;
mod check;
mod client;
mod cursor;
mod file_writer;
mod globs;
mod listing;
pub mod local;
mod nodes;
mod reader;
pub mod shuffle;
mod small_files;
mod write_options;
mod writer;

pub use check::{BlockCheck, Checker, FileCheck};
pub use client::{Client, Joining, Removal};
pub use cursor::FileCursor;
pub use file_writer::FileWriter;
pub use globs::Glob;
pub use reader::FileReader;
pub use shardmill_base::{Alignment, Error, ErrorKind, Result};
pub use shardmill_rpc::wire::{Entry, Trashed};
pub use shardmill_session::ClusterFile;
pub use write_options::WriteOptions;
pub use writer::BlockWriter;

/// Runs `work`, which may call the blocking methods here, on a thread of its own.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| ErrorKind::Other.because(cause))?
}
