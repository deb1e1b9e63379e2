//! Choosing among nodes or disks: those with more room and less to do get more, and those that lag get none.

use std::time::Duration;

/// Below this, nothing counts as lagging.
const LAG_MIN: Duration = Duration::from_secs(1);
const LAG_FACTOR: u32 = 8;

/// The latency above which one of a group lags. It is relative, so a group that is merely busy has no laggard.
pub fn lag_limit(latencies: impl IntoIterator<Item = Duration>) -> Duration {
    let mut latencies: Vec<_> = latencies.into_iter().collect();
    let middle = latencies.len().saturating_sub(1) / 2;
    let typical = if latencies.is_empty() { Duration::ZERO } else { *latencies.select_nth_unstable(middle).1 };
    LAG_MIN.max(typical * LAG_FACTOR)
}

/// A random key to choose the least of. Each candidate wins in proportion to its free space over its load.
pub fn lot(free_bytes: u64, load: u32, random: &mut fastrand::Rng) -> u64 {
    let waiting_time = -(1.0 - random.f64()).ln() * f64::from(load + 1) / (free_bytes + 1) as f64;
    // Positive floats sort as their bits do.
    waiting_time.abs().to_bits()
}
