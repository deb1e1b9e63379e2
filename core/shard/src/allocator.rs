//! Puts glommio's IO memory on huge pages.
//!
//! A megabyte of small pages is 256 segments to the disk's driver, which can fill a device's whole queue; of huge pages
//! it is one or two. glommio takes this memory from the global allocator and pins it at once, so only the allocator
//! can ask in time.

use rustix::mm::{Advice, madvise};
use shardmill_base::limits::{MIB, SECTOR_BYTES};
use std::alloc::{GlobalAlloc, Layout, System};

const HUGE_BYTES_MIN: usize = 4 * MIB;

/// The system's allocator, with huge pages for large sector-aligned blocks. A binary that runs shards should use it.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: shardmill_shard::Allocator = shardmill_shard::Allocator;
/// ```
pub struct Allocator;

// SAFETY: every block comes from `System` and returns to it, with the caller's own layout.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let block = unsafe { System.alloc(layout) };
        if layout.align() >= SECTOR_BYTES && layout.size() >= HUGE_BYTES_MIN && !block.is_null() {
            // SAFETY: the block is ours, and the hint changes none of its bytes.
            let _ = unsafe { madvise(block.cast(), layout.size(), Advice::LinuxHugepage) };
        }
        block
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}
