//! A client's session, kept alive in the background, and the leases under it.

use crate::Control;
use shardmill_base::limits::SESSION_TERM;
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_rpc::wire;
use std::{sync::Arc, time::Duration};
use tokio_util::task::AbortOnDropHandle;

const RENEWALS_PER_TERM: u32 = 5;
/// A session that cannot be closed in this long is left to expire.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Session {
    token: Token,
    /// Ends when the control plane says that the session has.
    renewals: AbortOnDropHandle<()>,
}

/// A lease under a session. It is released on drop.
pub struct Lease {
    control: Control,
    token: Token,
    held: bool,
}

impl Control {
    /// This client's session, opened on first use and again if it has been lost.
    pub async fn session(&self) -> Result<Token> {
        let mut session = self.shared.session.lock().await;
        if let Some(session) = session.as_ref().filter(|session| !session.renewals.is_finished()) {
            return Ok(session.token);
        }
        let term_ms = SESSION_TERM.as_millis() as u64;
        let token = self.call(wire::AcquireLease { name: None, parent: 0, term_ms }).await?.token;
        // Weak, so that dropping the last handle stops the renewals.
        let shared = Arc::downgrade(&self.shared);
        let renewals = self.runtime().spawn(async move {
            loop {
                tokio::time::sleep(SESSION_TERM / RENEWALS_PER_TERM).await;
                let Some(shared) = shared.upgrade() else { return };
                match Control::unfenced(shared).call(wire::RenewLease { token }).await {
                    Err(error) if error.kind == ErrorKind::Fenced => return tracing::info!(%error, "session lost"),
                    Err(error) => tracing::debug!(%error, "cannot renew the session"),
                    Ok(_) => {}
                }
            }
        });
        *session = Some(Session { token: Token(token), renewals: AbortOnDropHandle::new(renewals) });
        Ok(Token(token))
    }

    /// Takes a lease that lasts as long as the session. A name has one holder at a time.
    pub async fn lease(&self, name: Option<&str>) -> Result<Lease> {
        let request = wire::AcquireLease { name: name.map(Into::into), parent: self.session().await?.0, term_ms: 0 };
        Ok(Lease { control: self.clone(), token: Token(self.call(request).await?.token), held: true })
    }

    /// Ends the session and every lease under it, so that the cluster cleans up now and not when they expire.
    pub async fn close(&self) {
        if let Some(session) = self.shared.session.lock().await.take() {
            let _ =
                tokio::time::timeout(CLOSE_PATIENCE, self.call(wire::ReleaseLease { token: session.token.0 })).await;
        }
    }
}

impl Lease {
    pub fn token(&self) -> Token {
        self.token
    }

    /// For a lease that a committed change has ended already.
    pub fn ended(mut self) {
        self.held = false;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.held {
            let (control, token) = (self.control.clone(), self.token.0);
            self.control.runtime().spawn(async move { control.call(wire::ReleaseLease { token }).await });
        }
    }
}
