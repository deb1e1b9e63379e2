//! The loads behind `shardmill bench`. Each runs under a lease and names no file, so it leaves nothing behind.

mod loads;
mod measure;

pub use measure::Measurement;

/// How much work to put on a cluster. Its methods block, so they must not run on the runtime's own threads.
pub struct Load {
    pub client: shardmill_client::Client,
    pub bytes: u64,
    pub clients: usize,
}
