//! A node: shards, a control side, and task hosts. The same node serves a cluster or runs inside one process.

pub mod address;
mod data_directory;
mod gate;
mod heartbeat;
mod host_side;
mod listener;
mod memory;
mod node;
mod programs;
mod recent_log;
mod router;
mod seat;
mod secrets;
mod shards;
mod task_hosts;
mod task_user;

pub use host_side::{answer_node, is_task_host};
pub use memory::{MemoryPlan, default_memory};
pub use node::{Node, NodeConfig};
pub use recent_log::RecentLog;
pub use secrets::latest_secrets;
pub use shardmill_coordinator::Sharing;
