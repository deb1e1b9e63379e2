//! The jobs that ship with Shardmill. They use only the public API.

mod sort;
mod wordcount;

pub use sort::sort;
pub use wordcount::wordcount;

/// Every built-in job.
pub fn all() -> Vec<crate::Graph> {
    vec![sort(), wordcount()]
}
