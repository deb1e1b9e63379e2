//! A client's footing in a cluster: the cluster file, calls to the control plane, and sessions.
//!
//! ```no_run
//! # async fn example() -> shardmill_base::Result<()> {
//! use shardmill_session::{ClusterFile, Control};
//! let control = Control::connect(&ClusterFile::load("cluster.toml".as_ref())?);
//! let lease = control.lease(Some("nightly-import")).await?;
//! println!("holding fencing token {}", lease.token());
//! control.close().await;
//! # Ok(()) }
//! ```

mod cluster_file;
mod control;
mod leader;
mod session;

pub use cluster_file::ClusterFile;
pub use control::{Control, this_host};
pub use session::Lease;
