//! Clients for a cluster's files and shuffles, and the local files that stand at either end of a transfer.
//!
//! ```no_run
//! # async fn example() -> shardmill_base::Result<()> {
//! use futures::TryStreamExt;
//! use shardmill_client::{Client, WriteOptions};
//! use shardmill_session::{ClusterFile, Control};
//!
//! let client = Client::new(Control::connect(&ClusterFile::load("cluster.toml".as_ref())?));
//! let mut file = client.create("/greeting", WriteOptions::default()).await?;
//! file.blocks().write(b"hello\n").await?;
//! file.close().await?;
//!
//! let file = client.open("/greeting").await?;
//! let pieces: Vec<_> = file.read(0..file.length()).try_collect().await?;
//! assert_eq!(pieces.concat(), b"hello\n");
//! # Ok(()) }
//! ```

mod block_sender;
mod files;
pub mod local;
mod reader;
pub mod shuffle;
mod writer;

use shardmill_base::{ErrorKind, Result};

pub use files::{Client, FileWriter};
pub use reader::FileReader;
pub use writer::{BlockWriter, WriteOptions};

/// Runs `work`, which may call the blocking methods here, on a thread of its own.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| ErrorKind::Other.because(cause))?
}
