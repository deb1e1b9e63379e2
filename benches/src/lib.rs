//! The loads behind `shardmill bench`. They leave nothing behind.

pub mod coordination;
mod loads;
mod measure;
mod shuffle;
mod tasks;

pub use measure::Measurement;
pub use shuffle::Shape as ShuffleShape;

/// How much work to put on a cluster.
#[derive(Clone)]
pub struct Load {
    pub client: shardmill_client::Client,
    pub bytes: u64,
    pub clients: usize,
}
