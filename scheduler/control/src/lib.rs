//! The control plane: one Raft group that holds the namespace, membership, leases, values, keys and job records.
//!
//! A change is logged as the request that asked for it, and applied by `state`. What can be rebuilt from the nodes'
//! reports lives in the leader's `soft_state`, outside the log. No file or shuffle byte passes through here.

mod backup;
mod duties;
mod journal;
mod log_store;
mod members;
mod object_queries;
mod peers;
mod preparation;
mod proposer;
mod queries;
mod raft;
mod service;
mod shuffle_master;
mod snapshot;
mod soft_state;
mod state;
mod state_machine;
mod status;
mod transfers;
mod watching;

pub use backup::files_in_backup;
pub use journal::LOG_DIRECTORY;
pub use service::{ControlPlane, Settings};

#[cfg(test)]
mod fuzz;
#[cfg(test)]
#[path = "../../../tests/seeded.rs"]
mod seeded;
#[cfg(test)]
mod tests;
