//! Whether a session is certain to be in force, by its holder's own clock.

use rustix::time::{ClockId, clock_gettime};
use shardmill_base::{ErrorKind, Result};
use std::time::Duration;
use tokio::sync::watch;

/// Timers stand still while a machine is suspended, so the clock is read at least this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The time since the machine started. It never goes back, counts a suspension, and is the same in every process.
pub fn boot_clock() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("it is not negative")
}

/// The part of a term that a holder gives up: for its clock's drift, and to stop in.
pub(crate) fn margin(term: Duration) -> Duration {
    term / 10
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    safe_until: Duration,
    /// How often a renewal has come after `safe_until`.
    lapses: u64,
    pub has_ended: bool,
}

impl Standing {
    /// The cluster counts a term from when the renewal reaches it, which is later than when it was `sent`.
    pub fn renew(&mut self, sent: Duration, term: Duration) {
        self.lapses += u64::from(!self.is_safe());
        self.safe_until = self.safe_until.max(sent + term - margin(term));
    }

    pub fn is_safe(&self) -> bool {
        !self.has_ended && boot_clock() < self.safe_until
    }
}

/// Tells long work whether it may go on. Once it says no it never says yes again, and it says so before the cluster
/// can give anything of the session's to another.
#[derive(Clone)]
pub struct Hold {
    standing: watch::Receiver<Standing>,
    lapses: u64,
}

impl Hold {
    pub(crate) fn from_now(standing: watch::Receiver<Standing>) -> Self {
        let lapses = standing.borrow().lapses;
        Self { standing, lapses }
    }

    /// When it will be lost unless a renewal comes first, on the [`boot_clock`]. `None` once it is lost.
    pub fn deadline(&self) -> Option<Duration> {
        let standing = self.standing.borrow();
        (standing.lapses == self.lapses && standing.is_safe()).then_some(standing.safe_until)
    }

    pub fn is_held(&self) -> bool {
        self.deadline().is_some()
    }

    /// Waits until [`Self::deadline`] is no longer `known`, and returns it.
    pub async fn next_deadline(&self, known: Duration) -> Option<Duration> {
        let mut standing = self.standing.clone();
        while self.deadline() == Some(known) {
            tokio::select! {
                Ok(()) = standing.changed() => {}
                () = tokio::time::sleep(known.saturating_sub(boot_clock()).min(CHECK_INTERVAL)) => {}
            }
        }
        self.deadline()
    }

    pub async fn lost(&self) {
        let mut deadline = self.deadline();
        while let Some(known) = deadline {
            deadline = self.next_deadline(known).await;
        }
    }

    /// Runs `work`, and drops it with the error [`ErrorKind::Fenced`] as soon as the hold is lost.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        // After a pause, the work's own timers may fire before ours.
        let work = std::future::poll_fn(|context| match self.is_held() {
            true => work.as_mut().poll(context).map(Some),
            false => None.into(),
        });
        let done = tokio::select! {
            done = work => done,
            () = self.lost() => None,
        };
        done.ok_or_else(|| ErrorKind::Fenced.because("the lease was lost: its session could not be renewed in time"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_late_renewal_does_not_bring_back_a_hold_that_was_lost() {
        let (standing, term) = (watch::Sender::new(Standing::default()), Duration::from_millis(50));
        standing.send_modify(|it| it.renew(boot_clock(), term));
        let hold = Hold::from_now(standing.subscribe());
        assert_eq!(hold.during(std::future::pending::<()>()).await.unwrap_err().kind, ErrorKind::Fenced);
        standing.send_modify(|it| it.renew(boot_clock(), 1000 * term));
        assert!(!hold.is_held() && Hold::from_now(standing.subscribe()).is_held());
    }
}
