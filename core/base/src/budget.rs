//! Memory budgets: reserve before allocating, and wait when there is none.

use bytes::Bytes;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A number of bytes that holders share. Waiters are served in order, from any thread or runtime.
#[derive(Clone, Debug)]
pub struct Budget {
    free: Arc<Semaphore>,
    capacity: usize,
}

/// Reserved bytes, returned on drop.
#[derive(Debug)]
pub struct Permit(OwnedSemaphorePermit);

impl Budget {
    pub fn new(capacity: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(capacity)), capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn available(&self) -> usize {
        self.free.available_permits()
    }

    /// Waits for `bytes`. A request above the capacity takes all of it, so that it runs alone instead of never.
    pub async fn reserve(&self, bytes: usize) -> Permit {
        Permit(self.free.clone().acquire_many_owned(self.clamp(bytes)).await.expect("budgets are never closed"))
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Permit> {
        self.free.clone().try_acquire_many_owned(self.clamp(bytes)).ok().map(Permit)
    }

    fn clamp(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.min(self.capacity)).unwrap_or(u32::MAX)
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.0.num_permits()
    }

    /// Keeps the reservation until the last slice of `bytes` is dropped.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged {
            bytes: Bytes,
            _permit: Permit,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(Charged { bytes, _permit: self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::FutureExt;

    #[test]
    fn a_full_budget_waits_for_the_last_slice() {
        let budget = Budget::new(10);
        let slice = budget.try_reserve(8).unwrap().attach(Bytes::from_static(b"abcd")).slice(1..2);
        let mut waiter = Box::pin(budget.reserve(5));
        assert!((&mut waiter).now_or_never().is_none());
        drop(slice);
        assert_eq!(waiter.now_or_never().unwrap().bytes(), 5);
    }
}
