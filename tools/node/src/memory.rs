//! Divides a node's memory among its tasks, shuffles and transfers.

use shardmill_base::limits::{MIB, TASK_MEMORY_MIN};
use shardmill_base::{ErrorKind, Result};

const MEMORY_MIN: usize = 32 * MIB;
/// Code, stacks, and the control side.
const FIXED_BYTES: usize = 12 * MIB;
/// With less than this for each core, fewer cores are used.
const BYTES_PER_CORE_MIN: usize = 48 * MIB;
const SECOND_SLOT_BYTES_MIN: usize = 512 * MIB;
const TRANSFER_BYTES_MAX: usize = 192 * MIB;

const _: () = assert!((MEMORY_MIN - FIXED_BYTES) * 3 / 10 >= TASK_MEMORY_MIN);

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub shards: u16,
    pub slots: u16,
    /// For each task.
    pub task_bytes: usize,
    /// For each shard.
    pub shuffle_bytes: usize,
    /// For each shard, in each direction.
    pub transfer_bytes: usize,
}

/// Half of the machine's memory, or of its container's.
pub fn default_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.iter().filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min) / 2
}

impl MemoryPlan {
    /// By default there is a shard for each core. There is a task slot for each shard.
    pub fn new(memory: u64, shards: Option<u16>) -> Result<Self> {
        let memory = memory.min(1 << 50) as usize;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shards = shards.map_or(cores.min(memory / BYTES_PER_CORE_MIN), usize::from).max(1);
        if memory < MEMORY_MIN * shards {
            return Err(
                ErrorKind::Invalid.because(format!("--memory must be at least {}MiB", MEMORY_MIN * shards / MIB))
            );
        }
        let per_shard = (memory - FIXED_BYTES) / shards;
        // A lone slot would leave its core idle whenever its task waits for another node or a sync.
        let slots = if per_shard >= SECOND_SLOT_BYTES_MIN { shards.max(2) } else { shards };
        Ok(Self {
            shards: shards as u16,
            slots: slots as u16,
            task_bytes: per_shard * shards / slots * 3 / 10,
            // The shares leave some over, for what the heap keeps after it is freed.
            shuffle_bytes: per_shard * 45 / 100,
            transfer_bytes: TRANSFER_BYTES_MAX.min(per_shard / 20),
        })
    }

    /// The most that the pooled buffers of tasks may hold. Half of a task's memory is on the heap.
    pub fn task_pool_bytes(slots: u16, task_bytes: usize) -> usize {
        usize::from(slots) * task_bytes / 2
    }

    /// The most that the process's pooled buffers may hold.
    pub(crate) fn pool_bytes(&self, holds_tasks: bool) -> usize {
        let tasks = if holds_tasks { Self::task_pool_bytes(self.slots, self.task_bytes) } else { 0 };
        usize::from(self.shards) * (self.shuffle_bytes + 2 * self.transfer_bytes) + tasks
    }
}
