//! The control plane: one Raft group that holds the namespace, membership, leases and job records.
//!
//! A change is logged as the request that asked for it, and applied by `state`. What can be rebuilt from the nodes'
//! reports lives in `soft_state`, outside the log. No file or shuffle byte passes through here.

mod jobs;
mod log_store;
mod queries;
mod raft;
mod service;
mod soft_state;
mod state;
mod state_machine;

pub use service::ControlPlane;

#[cfg(test)]
mod tests;
