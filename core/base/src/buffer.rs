//! Page-aligned buffers from one lock-free pool per process.
//!
//! Touching fresh memory is over ten times slower than reusing it, and `malloc` hands large blocks back to the kernel.

use crate::limits::{MIB, SECTOR_BYTES};
use crate::pages::{Pages, mapped_bytes};
use bytes::Bytes;
use crossbeam_queue::SegQueue;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Size classes per power of two, so rounding up wastes at most an eighth.
const STEPS: usize = 8;
const CLASSES: usize = usize::BITS as usize * STEPS;
/// A large buffer may come from one of this many classes, and so be up to a quarter larger still.
const NEAR_CLASSES: usize = 3;
const NEAR_FIT_BYTES_MIN: usize = MIB / 8;

static IDLE: [SegQueue<Pages>; CLASSES] = [const { SegQueue::new() }; CLASSES];
static LIMIT_BYTES: AtomicUsize = AtomicUsize::new(256 * MIB);

/// Idle buffers are kept only while all buffers, idle or not, total less than `bytes`.
pub fn set_pool_limit(bytes: usize) {
    LIMIT_BYTES.store(bytes, Relaxed);
}

/// Gives every idle buffer back to the kernel.
pub fn release_idle() {
    shrink_to(0);
}

/// Gives the heap's free pages back to the kernel. glibc keeps those that lie between pages in use.
pub fn trim_heap() {
    // SAFETY: it changes no memory that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

fn shrink_to(bytes: usize) {
    for idle in IDLE.iter().rev() {
        while mapped_bytes() > bytes && idle.pop().is_some() {}
    }
}

/// The memory that a fresh buffer of `length` bytes takes.
pub fn footprint(length: usize) -> usize {
    let length = length.max(1);
    length.next_multiple_of(((1 << length.ilog2()) / STEPS).max(SECTOR_BYTES))
}

fn class(footprint: usize) -> usize {
    let power = footprint.ilog2();
    power as usize * STEPS + (footprint >> (power - STEPS.ilog2())) % STEPS
}

/// Aligned bytes that return to the pool on drop. They start out holding whatever their last user left.
pub struct Buffer {
    pages: Option<Pages>,
    length: usize,
}

impl Buffer {
    pub fn new(length: usize) -> Self {
        let footprint = footprint(length);
        // Pushes vary a little in size, and must not each leave a buffer idle and touch a fresh one.
        let near = if footprint >= NEAR_FIT_BYTES_MIN { NEAR_CLASSES } else { 1 };
        let pages = IDLE[class(footprint)..].iter().take(near).find_map(SegQueue::pop).unwrap_or_else(|| {
            shrink_to(LIMIT_BYTES.load(Relaxed).saturating_sub(footprint));
            Pages::new(footprint)
        });
        Self { pages: Some(pages), length }
    }

    /// The pieces one after another.
    pub fn concat(pieces: &[Bytes]) -> Self {
        let mut buffer = Self::new(total_length(pieces));
        gather(pieces, &mut buffer);
        buffer
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Shares the buffer without copying it.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

pub fn total_length(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

/// Copies the pieces to the start of `target`, and zeroes the rest.
pub fn gather(pieces: &[Bytes], mut target: &mut [u8]) {
    for piece in pieces {
        target.split_off_mut(..piece.len()).expect("the target holds every piece").copy_from_slice(piece);
    }
    target.fill(0);
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.pages.as_ref().expect("taken only on drop").bytes()[..self.length]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages.as_mut().expect("taken only on drop").bytes_mut()[..self.length]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take()
            && mapped_bytes() <= LIMIT_BYTES.load(Relaxed)
        {
            IDLE[class(pages.bytes().len())].push(pages);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_footprint() {
        let mut seen = std::collections::HashMap::new();
        for length in (0..40 * MIB).step_by(1021) {
            let footprint = footprint(length);
            assert!(footprint >= length && footprint <= length + length / STEPS + SECTOR_BYTES);
            assert_eq!(*seen.entry(class(footprint)).or_insert(footprint), footprint);
        }
    }

    #[test]
    fn buffers_are_aligned_and_reused() {
        let address = Buffer::new(777_777).as_ptr();
        assert!(address.addr().is_multiple_of(SECTOR_BYTES));
        assert_eq!(Buffer::new(777_000).as_ptr(), address);
    }
}
