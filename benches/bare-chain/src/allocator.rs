//! Puts glommio's IO memory on huge pages.
//!
//! A megabyte of small pages is 256 segments to the disk's driver, which can fill a device's whole queue; of huge pages
//! it is one or two. glommio takes this memory from the global allocator and pins it at once, so only the allocator
//! can ask in time.

use rustix::mm::{Advice, madvise};
use shardmill_base::limits::{HUGE_PAGE_BYTES, SECTOR_BYTES};
use std::alloc::{GlobalAlloc, Layout, System};

/// The system's allocator, with huge pages for large sector-aligned blocks.
pub struct Allocator;

/// The layout to use in place of `layout`, if it is one for huge pages.
///
/// io_uring treats a registered buffer as small pages unless it is huge pages from end to end.
fn huge(layout: Layout) -> Option<Layout> {
    layout.align_to(HUGE_PAGE_BYTES).ok().filter(|_| layout.align() >= SECTOR_BYTES && layout.size() >= HUGE_PAGE_BYTES)
}

// SAFETY: every block comes from `System`, at least as aligned as asked, and returns to it with the same layout.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let block = unsafe { System.alloc(huge(layout).unwrap_or(layout)) };
        if huge(layout).is_some() && !block.is_null() {
            // SAFETY: the block is ours, and the hint changes none of its bytes.
            let _ = unsafe { madvise(block.cast(), layout.size(), Advice::LinuxHugepage) };
        }
        block
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(huge(layout).unwrap_or(layout)) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are passed on. A block that may be huge before or after is moved whole.
        unsafe {
            if layout.align() < SECTOR_BYTES {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, huge(layout).unwrap_or(layout)) }
    }
}
