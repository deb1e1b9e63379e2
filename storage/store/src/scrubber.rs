//! Reads every replica in turn, so that rot is found while other copies are still good.

use crate::Store;
use crate::volume::Extent;
use shardmill_base::limits::{KIB, SEND_DATA_BYTES};
use shardmill_base::{BlockId, Result};
use shardmill_rpc::wire;
use shardmill_shard::{Local, Runtime};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_secs(1);
pub const READ_BYTES: u64 = SEND_DATA_BYTES as u64;
/// What looking at a block costs, besides its bytes.
const BLOCK_COST_BYTES: u64 = 4 * KIB as u64;

/// Checks a replica's first `length` bytes. What that shows of it, good or bad, is announced.
pub async fn verify(store: &Store, block: BlockId, length: u64, in_background: bool) -> Result<()> {
    let earlier = store.blocks.extent(block);
    for start in (0..length).step_by(READ_BYTES as usize) {
        let end = length.min(start + READ_BYTES);
        if in_background {
            store.pacer.admit((end - start) as usize).await;
        }
        store.blocks.read_packets(block, start..end).await?;
    }
    // A read may have failed only for a while.
    let is_cleared = |it: &Extent| earlier.is_some_and(|earlier| earlier.is(it)) && u64::from(it.sound_length) < length;
    if let Some(extent) = store.blocks.extent(block).filter(is_cleared) {
        store.blocks.judge(block, Extent { sound_length: length as u32, ..extent }).await;
    }
    Ok(())
}

/// Goes round the blocks once in each `period`, at an even pace.
pub async fn run(store: &Store, period: Duration) {
    // The wall clock says where to start, so a node that restarts often still reaches every block.
    let progress = (u128::from(wire::unix_ms()) % period.as_millis().max(1)) as f64 / period.as_millis().max(1) as f64;
    let start = store.blocks.next_after(BlockId::default(), (progress * store.blocks.totals().0 as f64) as usize);
    let (mut last, mut allowance, mut last_tick) = (start.unwrap_or_default().0, 0.0, Instant::now());
    loop {
        Local::sleep(TICK).await;
        let (blocks, bytes) = store.blocks.totals();
        let pass = (bytes + blocks as u64 * BLOCK_COST_BYTES) as f64;
        let elapsed = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
        allowance = pass.min(allowance + pass * elapsed.div_duration_f64(period));
        while let Some((block, length)) = store.blocks.next_after(last, 0)
            && allowance >= (length + BLOCK_COST_BYTES) as f64
        {
            (last, allowance) = (block, allowance - (length + BLOCK_COST_BYTES) as f64);
            let _ = verify(store, block, length, true).await;
        }
    }
}
