//! One sync for all who wait for it.

use crate::Result;
use std::cell::Cell;
use tokio::sync::Mutex;

/// For the tasks of one thread.
#[derive(Default)]
pub struct SharedSync {
    /// The number of the last sync that has begun, and of the last that has succeeded.
    begun: Cell<u64>,
    done: Mutex<u64>,
}

impl SharedSync {
    /// Returns once a sync that began after this call has succeeded. That is `sync`, unless another caller's came first.
    pub async fn run(&self, sync: impl Future<Output = Result<()>>) -> Result<()> {
        let needed = self.begun.get() + 1;
        let mut done = self.done.lock().await;
        if *done < needed {
            // Lets those who are ready join it.
            tokio::task::yield_now().await;
            self.begun.update(|begun| begun + 1);
            sync.await?;
            *done = self.begun.get();
        }
        Ok(())
    }
}
