//! What a shard does at its start with two replicas of one block.

use crate::blocks::Blocks;
use crate::scrubber::READ_BYTES;
use crate::volume::Extent;
use shardmill_base::BlockId;
use std::rc::Rc;

async fn sound_length(block: BlockId, extent: &Extent) -> u32 {
    for start in (0..u64::from(extent.length)).step_by(READ_BYTES as usize) {
        if let Err((position, _)) = extent.read(block, start..start + READ_BYTES).await {
            return position as u32;
        }
    }
    extent.length
}

/// Keeps the better of each pair of replicas. A crash leaves a pair between a copy's sync and the delete of what it
/// replaced, and so does a disk that could not log that delete.
pub async fn choose_among_twins(blocks: Rc<Blocks>) {
    for (block, mut twin) in blocks.twins.take() {
        if let Some(mut listed) = blocks.extent(block) {
            (listed.sound_length, twin.sound_length) =
                (sound_length(block, &listed).await, sound_length(block, &twin).await);
            let worth = |extent: &Extent| (extent.sound_length, blocks.volume(extent).takes_blocks());
            if blocks.extent(block).is_some_and(|current| current.is(&listed)) {
                if worth(&twin) > worth(&listed) {
                    std::mem::swap(&mut listed, &mut twin);
                }
                blocks.judge(block, listed).await;
            }
        }
        blocks.discard(vec![(block, twin)]).await;
    }
}
