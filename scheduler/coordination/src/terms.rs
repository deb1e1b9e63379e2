//! When sessions run out. Only the leader keeps this, so a renewal needs no log entry.

use crate::Leases;
use shardmill_base::{ErrorKind, Result, Token};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A longer gap between checks means that the leader itself was stalled, and may have missed renewals.
const STALL: Duration = Duration::from_secs(2);

/// A new one gives every session a full term.
#[derive(Default)]
pub struct Terms {
    /// `None` once the session has been declared over, which no renewal undoes.
    renewed: HashMap<Token, Option<Instant>>,
    last_check: Option<Instant>,
}

impl Terms {
    pub fn renew(&mut self, leases: &Leases, session: Token, now: Instant) -> Result<()> {
        leases.check(session)?;
        let renewed = self.renewed.entry(session).or_insert(Some(now)).as_mut();
        *renewed.ok_or_else(|| ErrorKind::Fenced.because(format!("session {session} has expired")))? = now;
        Ok(())
    }

    /// The sessions to end. Call it several times a second.
    pub fn expired(&mut self, leases: &Leases, now: Instant) -> Vec<Token> {
        let stalled = self.last_check.replace(now).is_some_and(|last| now - last > STALL);
        self.renewed.retain(|&session, renewed| leases.is_held(session) && !(stalled && renewed.is_some()));
        let is_over = |&(session, term): &(Token, Duration)| {
            let renewed = self.renewed.entry(session).or_insert(Some(now));
            renewed.take_if(|renewed| now - *renewed > term);
            renewed.is_none()
        };
        leases.sessions().filter(is_over).map(|(session, _)| session).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs checks and renewals at the given seconds, and returns the second at which a 3-second session expires.
    fn expiry(checks: &[u64], renewals: &[u64]) -> Option<u64> {
        let (mut leases, mut terms, start) = (Leases::new(1), Terms::default(), Instant::now());
        let session = leases.open_session(Duration::from_secs(3), None);
        let expiry = checks.iter().copied().find(|second| {
            let now = start + Duration::from_secs(*second);
            renewals.contains(second).then(|| terms.renew(&leases, session, now).unwrap());
            terms.expired(&leases, now) == [session]
        });
        assert_eq!(terms.renew(&leases, session, start).is_err(), expiry.is_some());
        expiry
    }

    #[test]
    fn a_session_lasts_one_term_from_its_last_renewal() {
        assert_eq!(expiry(&[0, 1, 2, 3, 4, 5], &[]), Some(4));
        assert_eq!(expiry(&[0, 1, 2, 3, 4, 5, 6, 7], &[2]), Some(6));
    }

    #[test]
    fn a_stalled_leader_grants_a_full_term() {
        assert_eq!(expiry(&[0, 1, 60, 61, 62, 63, 64], &[]), Some(64));
    }
}
