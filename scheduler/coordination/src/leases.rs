//! Who holds what. A session is a lease with a term of its own; any other lease ends with its parent.

use serde::{Deserialize, Serialize};
use shardmill_base::limits::LEASES_MAX;
use shardmill_base::{ErrorKind, Result, Token};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lease {
    session: Token,
    parent: Option<Token>,
    children: BTreeSet<Token>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Session {
    term: Duration,
    /// `None` for the cluster's own.
    principal: Option<String>,
}

/// The leases in force. [`crate::Terms`] says when a session must end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Leases {
    last: Token,
    held: BTreeMap<Token, Lease>,
    sessions: BTreeMap<Token, Session>,
}

impl Leases {
    pub fn new(incarnation: u16) -> Self {
        Self { last: Token::new(incarnation, 0), ..Self::default() }
    }

    pub fn open_session(&mut self, term: Duration, principal: Option<&str>) -> Token {
        self.last.0 += 1;
        self.held.insert(self.last, Lease { session: self.last, parent: None, children: BTreeSet::new() });
        self.sessions.insert(self.last, Session { term, principal: principal.map(Into::into) });
        self.last
    }

    pub fn check_room(&self) -> Result<()> {
        match self.held.len() < LEASES_MAX {
            true => Ok(()),
            false => Err(ErrorKind::OverQuota.because(format!("the cluster has {LEASES_MAX} leases, its limit"))),
        }
    }

    /// A lease under `parent`.
    pub fn grant(&mut self, parent: Token) -> Result<Token> {
        let session = self.check_room().and_then(|()| self.session_of(parent))?;
        self.last.0 += 1;
        self.held.insert(self.last, Lease { session, parent: Some(parent), children: BTreeSet::new() });
        self.held.get_mut(&parent).expect("checked above").children.insert(self.last);
        Ok(self.last)
    }

    /// Makes a lease that has nothing under it a session of its own, which never expires.
    pub fn detach(&mut self, token: Token) -> Result<()> {
        let principal = self.sessions[&self.session_of(token)?].principal.clone();
        let lease = self.held.get_mut(&token).expect("it has a session");
        let Some(parent) = lease.parent.take_if(|_| lease.children.is_empty()) else {
            return Err(ErrorKind::Invalid.because(format!("lease {token} is a session, or has others under it")));
        };
        lease.session = token;
        self.held.get_mut(&parent).expect("a parent outlasts its children").children.remove(&token);
        self.sessions.insert(token, Session { term: Duration::MAX, principal });
        Ok(())
    }

    /// Ends a lease and all under it, and returns those that were in force.
    pub fn end(&mut self, token: Token) -> Vec<Token> {
        self.sessions.remove(&token);
        let (mut ended, mut rest) = (Vec::new(), vec![token]);
        while let Some(token) = rest.pop() {
            let Some(lease) = self.held.remove(&token) else { continue };
            if let Some(parent) = lease.parent.and_then(|parent| self.held.get_mut(&parent)) {
                parent.children.remove(&token);
            }
            rest.extend(lease.children);
            ended.push(token);
        }
        ended
    }

    /// The latest token that was granted.
    pub fn last(&self) -> Token {
        self.last
    }

    pub fn held(&self) -> impl Iterator<Item = Token> {
        self.held.keys().copied()
    }

    pub fn is_held(&self, token: Token) -> bool {
        self.held.contains_key(&token)
    }

    /// False for a token that has yet to be granted, so that nothing is cleaned up on a stranger's behalf.
    pub fn has_ended(&self, token: Token) -> bool {
        token <= self.last && !self.is_held(token)
    }

    /// The fence: an error unless the lease is in force.
    pub fn check(&self, token: Token) -> Result<()> {
        self.session_of(token).map(drop)
    }

    pub fn session_of(&self, token: Token) -> Result<Token> {
        let ended = || {
            let cause = "its holder stopped or was cut off";
            ErrorKind::Fenced.because(format!("lease {token} (fence {}) has ended: {cause}", token.0))
        };
        self.held.get(&token).map(|lease| lease.session).ok_or_else(ended)
    }

    /// Whether the lease is in force, under a session that `principal` opened.
    pub fn is_held_by(&self, token: Token, principal: &str) -> bool {
        self.held.get(&token).is_some_and(|lease| self.sessions[&lease.session].principal.as_deref() == Some(principal))
    }

    /// With their terms.
    pub fn sessions(&self) -> impl Iterator<Item = (Token, Duration)> {
        self.sessions.iter().map(|(&token, session)| (token, session.term))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_is_yet_to_come_has_not_ended() {
        let mut leases = Leases::new(2);
        let session = leases.open_session(Duration::from_secs(1), None);
        leases.end(session);
        assert!(leases.has_ended(session));
        assert!(!leases.has_ended(Token(session.0 + 1)));
    }
}
