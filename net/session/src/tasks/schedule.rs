//! When repeating work is due. Times are milliseconds of the wall clock, since 1970.

use chrono::DateTime;
use croner::Cron;
use serde::{Deserialize, Serialize};
use shardmill_base::{ErrorKind, Result};
use std::time::Duration;

/// The slots in which a task runs.
#[derive(Clone, Debug)]
pub struct Schedule(Slots);

#[derive(Clone, Debug)]
enum Slots {
    Every(u64),
    Cron(Box<Cron>),
}

/// What the cluster keeps of a task, so that its schedule moves with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Progress {
    /// No slot up to this one is run.
    pub last_slot_unix_ms: Option<u64>,
    /// A start that the task chose for itself.
    pub next_start_unix_ms: Option<u64>,
}

fn occurrence(cron: &Cron, unix_ms: u64, forward: bool) -> Option<u64> {
    let time = DateTime::from_timestamp((unix_ms / 1000).try_into().ok()?, 0)?;
    let found =
        if forward { cron.find_next_occurrence(&time, false) } else { cron.find_previous_occurrence(&time, true) };
    found.ok()?.timestamp_millis().try_into().ok()
}

impl Schedule {
    /// At once, and then every `interval` from that start.
    pub fn every(interval: Duration) -> Result<Self> {
        match interval.as_millis().try_into() {
            Ok(interval @ 1..) => Ok(Self(Slots::Every(interval))),
            _ => Err(ErrorKind::Invalid.because("an interval must be at least 1ms")),
        }
    }

    /// Five fields as in crontab, or six with seconds first, or a name such as `@daily`. Times are in UTC.
    pub fn cron(expression: &str) -> Result<Self> {
        let invalid = |cause: String| ErrorKind::Invalid.because(format!("cron expression {expression:?}: {cause}"));
        let cron = expression.parse::<Cron>().map_err(|cause| invalid(cause.to_string()))?;
        occurrence(&cron, shardmill_rpc::wire::unix_ms(), true).ok_or_else(|| invalid("it never comes".into()))?;
        Ok(Self(Slots::Cron(Box::new(cron))))
    }

    /// A new task's progress. Slots that come after `now` count as missed, though nobody is there for them.
    pub(crate) fn begin(&self, now: u64) -> Progress {
        Progress { last_slot_unix_ms: matches!(self.0, Slots::Cron(_)).then_some(now), next_start_unix_ms: None }
    }

    /// The slot to run next, which may be in the future. Of those that were missed, it is the latest.
    pub(crate) fn next_slot(&self, progress: Progress, now: u64) -> Option<u64> {
        match (&self.0, progress.last_slot_unix_ms, progress.next_start_unix_ms) {
            (_, _, Some(chosen)) => Some(chosen.max(now)),
            (_, None, None) => Some(now),
            (Slots::Every(interval), Some(last), None) => {
                last.checked_add((now.saturating_sub(last) / interval).max(1) * interval)
            }
            (Slots::Cron(cron), Some(last), None) => {
                occurrence(cron, now, false).filter(|&missed| missed > last).or_else(|| occurrence(cron, last, true))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: u64 = 60_000;

    fn after(schedule: &Schedule, last: u64, now: u64) -> Option<u64> {
        schedule.next_slot(Progress { last_slot_unix_ms: Some(last), next_start_unix_ms: None }, now)
    }

    #[test]
    fn missed_slots_collapse_to_the_latest_and_none_comes_twice() {
        for schedule in [Schedule::every(Duration::from_mins(5)).unwrap(), Schedule::cron("*/5 * * * *").unwrap()] {
            assert_eq!(after(&schedule, 10 * MINUTE, 10 * MINUTE), Some(15 * MINUTE));
            assert_eq!(after(&schedule, 10 * MINUTE, 15 * MINUTE + 1), Some(15 * MINUTE));
            assert_eq!(after(&schedule, 10 * MINUTE, 62 * MINUTE), Some(60 * MINUTE));
            assert_eq!(after(&schedule, 10 * MINUTE, 2 * MINUTE), Some(15 * MINUTE), "the clock went back");
        }
    }

    #[test]
    fn an_interval_starts_at_once_and_cron_at_its_next_time() {
        let first = |schedule: Schedule| schedule.next_slot(schedule.begin(MINUTE + 7), MINUTE + 7);
        assert_eq!(first(Schedule::every(Duration::from_mins(5)).unwrap()), Some(MINUTE + 7));
        assert_eq!(first(Schedule::cron("@hourly").unwrap()), Some(60 * MINUTE));
        assert!(["", "61 * * * *", "0 0 30 2 *"].iter().all(|expression| Schedule::cron(expression).is_err()));
    }
}
