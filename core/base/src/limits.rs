//! Every size and time limit that more than one crate relies on.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Direct IO needs offsets, lengths and addresses that are multiples of this.
pub const SECTOR_BYTES: usize = 4 * KIB;
pub const CACHE_LINE_BYTES: usize = 64;
pub const HUGE_PAGE_BYTES: usize = 2 * MIB;
/// A full packet, header included.
pub const PACKET_BYTES: usize = 64 * KIB;
/// The packets that travel in one send, and reach the disk in one write.
pub const PACKETS_PER_SEND: usize = 16;
pub const SEND_BYTES: usize = PACKETS_PER_SEND * PACKET_BYTES;
pub const SEND_DATA_BYTES: usize = PACKETS_PER_SEND * crate::packet::DATA_BYTES;

pub const BLOCK_BYTES_DEFAULT: u64 = 64 * MIB as u64;
pub const BLOCK_BYTES_MIN: u64 = 64 * KIB as u64;
pub const BLOCK_BYTES_MAX: u64 = GIB as u64;
/// A block of one packet travels inside its request, and needs no stream.
pub const SMALL_BLOCK_BYTES_MAX: usize = crate::packet::DATA_BYTES;
/// How many small blocks the control plane names at once.
pub const LOT_BLOCKS: u32 = 512;
pub const REPLICAS_DEFAULT: u8 = 3;
pub const REPLICAS_MAX: u8 = 16;

/// The flatbuffer part of a call or reply.
pub const MESSAGE_BYTES_MAX: usize = 256 * MIB;
/// The bulk part of a call or reply. It must hold the longest record with the chunk around it.
pub const PAYLOAD_BYTES_MAX: usize = GIB + 64 * MIB;
pub const RECORD_BYTES_MAX: usize = GIB;
pub const TASK_MEMORY_MIN: usize = 4 * MIB;
pub const PARTITIONS_MAX: u32 = 100_000;
pub const APPLICATION_SHUFFLES_MAX: usize = 10_000;
/// Of each disk, unless an operator says otherwise.
pub const SHUFFLE_DISK_PERCENT: u8 = 75;

/// Of one stage.
pub const COUNTERS_MAX: usize = 256;
/// What is kept of a job's log: its end.
pub const JOB_LOG_BYTES_MAX: usize = 32 * KIB;
pub const PRIORITY_DEFAULT: u8 = 10;

pub const PATH_BYTES_MAX: usize = 4096;
pub const NAME_BYTES_MAX: usize = 255;
/// A file's blocks travel in one message, with their places.
pub const FILE_BLOCKS_MAX: usize = 500_000;
pub const DISKS_MAX: usize = 256;

/// Of one object's tag, names and values.
pub const ATTRIBUTES_BYTES_MAX: usize = 8 * KIB;
/// Of one page of objects, uploads or buckets.
pub const PAGE_KEYS_MAX: u16 = 1000;
pub const UPLOAD_PARTS_MAX: u16 = 10_000;
/// Multipart uploads that have begun and not ended.
pub const UPLOADS_MAX: u64 = 100_000;

pub const VALUE_BYTES_MAX: usize = MIB;
/// Of one atomic change to values.
pub const CHANGES_MAX: usize = 1000;
pub const CHANGES_BYTES_MAX: usize = 4 * MIB;
/// A value's children travel in one message. The bytes count paths and data.
pub const CHILDREN_MAX: u64 = 100_000;
pub const CHILDREN_BYTES_MAX: u64 = 64 * MIB as u64;
pub const VALUES_MAX: u64 = 1_000_000;
pub const VALUES_BYTES_MAX: u64 = 256 * MIB as u64;
pub const SESSION_WATCHES_MAX: usize = 10_000;
pub const WATCHES_MAX: usize = 200_000;
pub const LEASES_MAX: usize = 1_000_000;
pub const KEYS_MAX: usize = 10_000;
pub const GROUP_PARTITIONS_MAX: u32 = 10_000;
/// The values that the cluster keeps for itself.
pub const RESERVED_VALUES: &str = "/shardmill";

/// How long a call may wait for its reply, unless it says otherwise.
pub const CALL_DEADLINE: Duration = Duration::from_secs(30);
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A block ends once it has waited this long in all for bytes, so that a slow writer does not keep the nodes' memory.
pub const BLOCK_IDLE_MAX: Duration = Duration::from_secs(5);
/// How long a session outlives its last renewal, unless it asks for another term.
pub const SESSION_TERM: Duration = Duration::from_secs(15);
pub const SESSION_TERMS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(24);
/// A watch's call is answered after this long, though nothing has changed.
pub const WATCH_WAIT: Duration = Duration::from_secs(60);
/// How long a removed file can be restored.
pub const TRASH_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

const _: () = assert!(CHILDREN_BYTES_MAX + 100 * CHILDREN_MAX < MESSAGE_BYTES_MAX as u64);
const _: () = assert!(PACKET_BYTES.is_multiple_of(SECTOR_BYTES));
const _: () = assert!(RECORD_BYTES_MAX < PAYLOAD_BYTES_MAX && PAYLOAD_BYTES_MAX < u32::MAX as usize);
