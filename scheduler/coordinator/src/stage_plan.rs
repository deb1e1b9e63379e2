//! Turns a stage into tasks: one per split, or one per run of partitions.

use shardmill_base::NodeId;
use shardmill_rpc::wire;

/// What sets one task apart from the rest of its stage.
pub struct Share {
    pub task: wire::Task,
    pub bytes: u64,
    pub holders: Vec<NodeId>,
}

pub fn of_splits(splits: &[wire::Split]) -> Vec<Share> {
    let share = |split: &wire::Split| Share {
        task: wire::Task { split: split.description.clone(), ..<_>::default() },
        bytes: split.bytes,
        holders: split.nodes.iter().copied().map(NodeId).collect(),
    };
    splits.iter().map(share).collect()
}

/// Packs neighbouring partitions of one shard into tasks of about `task_bytes`, from their measured sizes.
pub fn of_partitions(shuffle: &wire::Shuffle, tallies: &[wire::Tally], task_bytes: u64) -> Vec<Share> {
    let input_total = tallies.iter().map(|tally| tally.bytes).sum();
    let (mut shares, mut input_offset) = (Vec::<Share>::new(), 0);
    for (partition, &wire::Tally { bytes, .. }) in (0..).zip(tallies) {
        let shard = shuffle.home_of(partition);
        let has_room = |share: &&mut Share| {
            shuffle.home_of(share.task.first_partition) == shard && share.bytes + bytes < task_bytes
        };
        match shares.last_mut().filter(has_room) {
            Some(share) => {
                (share.task.partition_count, share.bytes) = (share.task.partition_count + 1, share.bytes + bytes)
            }
            None => {
                let task = wire::Task {
                    first_partition: partition,
                    partition_count: 1,
                    input_offset,
                    input_total,
                    ..<_>::default()
                };
                shares.push(Share { task, bytes, holders: vec![NodeId(shuffle.workers[shard].place.node)] });
            }
        }
        input_offset += bytes;
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_cover_every_partition_once_and_stay_within_a_shard() {
        let shuffle = wire::Shuffle {
            partitions: 6,
            workers: [3, 6].map(|partitions_end| wire::Worker { partitions_end, ..<_>::default() }).into(),
            ..<_>::default()
        };
        let tallies = [4, 4, 1, 0, 30, 2].map(|bytes| wire::Tally { bytes, ..<_>::default() });
        let cuts = |task_bytes| -> Vec<_> {
            let tasks = of_partitions(&shuffle, &tallies, task_bytes).into_iter().map(|share| share.task);
            tasks.map(|task| (task.first_partition, task.partition_count, task.input_offset)).collect()
        };
        assert_eq!(cuts(10), [(0, 3, 0), (3, 1, 9), (4, 1, 9), (5, 1, 39)]);
        assert_eq!(cuts(0).len(), 6);
    }
}
