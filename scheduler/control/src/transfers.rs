//! Images that cross the network piece by piece: backups on their way out, and snapshots on their way in.

use crate::snapshot::Image;
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The other side of one that has not moved for this long has gone.
const IDLE_MAX: Duration = Duration::from_secs(60);

/// By their numbers, and with when each last moved.
#[derive(Default)]
pub struct Transfers(HashMap<u64, (Image, Instant)>);

impl Transfers {
    pub fn begin(&mut self, number: u64, image: Image) {
        self.0.insert(number, (image, Instant::now()));
    }

    pub fn resume(&mut self, number: u64) -> Option<Image> {
        let (image, moved) = self.0.get_mut(&number)?;
        *moved = Instant::now();
        Some(image.clone())
    }

    pub fn end(&mut self, number: u64) {
        self.0.remove(&number);
    }

    pub fn expire(&mut self) {
        self.0.retain(|_, (_, moved)| moved.elapsed() < IDLE_MAX);
    }
}
