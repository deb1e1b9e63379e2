//! Runs jobs that it knows only as plans.
//!
//! Each job has its own coordinator, on some node, which offers its tasks to the nodes. A node claims one whenever it
//! has a slot free, and runs it in the job's task host. [`Scheduler`] is both halves, for one node.

mod coordinator;
mod scheduler;
mod slots;
mod stage_plan;
mod tasks;

pub use scheduler::Scheduler;
pub use slots::{Launcher, TaskHost};
