//! What a shard serves: blocks on its disk, the receiving end of chains, and shuffle partitions.
//!
//! It is written once, above the seam of `shardmill-shard`, and shares nothing with other shards.

mod blocks;
mod receiver;
mod segment;
mod segment_log;
mod service;
mod shuffle;

pub use service::{Event, Order, Settings, Store};

#[cfg(test)]
mod tests;
