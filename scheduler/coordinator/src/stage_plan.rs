//! Turns a stage into tasks: one per split, or one per run of partitions.

use crate::tasks::Need;
use shardmill_base::NodeId;
use shardmill_rpc::wire;

/// A stage that samples its input runs at most this many of the tasks that it would have.
const SAMPLED_TASKS_MAX: usize = 4;

/// What sets one task apart from the rest of its stage.
pub struct Share {
    pub task: wire::Task,
    pub need: Need,
}

/// A finalized shuffle, and what each of its partitions holds.
pub type Measured<'a> = (&'a wire::Shuffle, &'a [wire::Tally]);

pub fn shares(stage: &wire::Stage, reads: &[Measured]) -> Vec<Share> {
    let of_split = |split: &wire::Split| Share {
        task: wire::Task { split: split.description.clone(), ..<_>::default() },
        need: Need { bytes: split.bytes, holders: split.nodes.iter().copied().map(NodeId).collect() },
    };
    if reads.is_empty() {
        return stage.splits.iter().map(of_split).collect();
    }
    let mut shares = of_partitions(reads, stage.task_bytes);
    if stage.is_sample {
        shares.retain(|share| share.need.bytes > 0);
        let step = shares.len().div_ceil(SAMPLED_TASKS_MAX).max(1);
        shares = shares.into_iter().step_by(step).collect();
    }
    shares
}

/// Packs neighbouring partitions into tasks of about `task_bytes`, from their measured sizes. A task stays within one
/// shard of the largest input.
fn of_partitions(reads: &[Measured], task_bytes: u64) -> Vec<Share> {
    let total = |(_, tallies): &&Measured| tallies.iter().map(|tally| tally.bytes).sum::<u64>();
    let (largest, _) = reads.iter().max_by_key(total).expect("the stage reads a channel");
    let (mut shares, mut input_offset, input_total) = (Vec::<Share>::new(), 0, reads.iter().map(|it| total(&it)).sum());
    for partition in 0..largest.partitions {
        let bytes = reads.iter().filter_map(|(_, tallies)| tallies.get(partition as usize)).map(|it| it.bytes).sum();
        let shard = largest.home_of(partition);
        let has_room =
            |it: &&mut Share| largest.home_of(it.task.partitions.start) == shard && it.need.bytes + bytes < task_bytes;
        match shares.last_mut().filter(has_room) {
            Some(share) => (share.task.partitions.end, share.need.bytes) = (partition + 1, share.need.bytes + bytes),
            None => shares.push(Share {
                task: wire::Task {
                    partitions: (partition..partition + 1).into(),
                    input_offset,
                    input_total,
                    ..<_>::default()
                },
                need: Need { bytes, holders: vec![NodeId(largest.workers[shard].place.node)] },
            }),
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
            let tasks = of_partitions(&[(&shuffle, &tallies)], task_bytes).into_iter().map(|share| share.task);
            tasks.map(|task| (task.partitions.range(), task.input_offset)).collect()
        };
        assert_eq!(cuts(10), [(0..3, 0), (3..4, 9), (4..5, 9), (5..6, 39)]);
        assert_eq!(cuts(0).len(), 6);
    }
}
