//! What a shard serves: blocks on its disk, the receiving end of chains, and shuffle partitions.
//!
//! It is written once, above the seam of `shardmill-shard`, and shares nothing with other shards.

mod block_writer;
mod blocks;
mod copier;
mod pacer;
mod receiver;
mod scrubber;
mod segment;
mod segment_log;
mod service;
mod shuffle;
mod small_blocks;
mod twins;
mod volume;
mod watched_disk;

pub use service::{Event, Order, Settings, ShardHealth, Store};
pub use shuffle::Limits as ShuffleLimits;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
#[path = "../../../tests/seeded.rs"]
mod seeded;
#[cfg(test)]
mod tests;
