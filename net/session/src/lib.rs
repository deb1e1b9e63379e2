//! A client's footing in a cluster, and coordination: values, watches, locks, groups and leased tasks.
//!
//! Everything starts from a [`Control`].
//!
//! ```no_run
//! # async fn example() -> shardmill_session::Result<()> {
//! use shardmill_session::{ClusterFile, Control};
//!
//! let control = Control::connect(&ClusterFile::load("cluster.toml".as_ref())?);
//! let lock = control.lock("nightly-import").await?;
//! // Refused if the lock has passed on, even while this process was paused.
//! lock.control().set("/import/last", "2027-01-04").await?;
//! lock.release().await?;
//! control.close().await;
//! # Ok(()) }
//! ```

mod cluster_file;
mod control;
mod groups;
mod hold;
mod leader;
mod lock;
mod secret_file;
#[cfg(test)]
#[path = "../../../tests/seeded.rs"]
mod seeded;
mod session;
mod tasks;
mod values;
mod watch;

pub use cluster_file::ClusterFile;
pub use control::{Control, FENCE_VARIABLE, inherited_fences, this_host};
pub use groups::{Assignment, Candidate, Group, GroupView, Member, Owner, Partition, Policy, Server};
pub use hold::{Hold, boot_clock};
pub use lock::{Holder, Lock, LockStatus};
pub use secret_file::{parse_secretly, save_secretly};
pub use session::{Lease, SessionEvent};
pub use shardmill_base::{Error, ErrorKind, Result, Token};
pub use shardmill_rpc::wire::{Change, Value, View};
pub use tasks::{LeasedTask, Run, Schedule};
pub use watch::Watch;
