//! Who holds what. A session is a lease with a term of its own; any other lease ends with its parent.

use serde::{Deserialize, Serialize};
use shardmill_base::{ErrorKind, Result, Token};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Life {
    Term(Duration),
    Parent(Token),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Lease {
    life: Life,
    name: Option<String>,
    children: BTreeSet<Token>,
}

/// The leases in force. [`crate::Terms`] says when a session must end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Leases {
    last: Token,
    held: BTreeMap<Token, Lease>,
    names: BTreeSet<String>,
}

impl Leases {
    pub fn new(incarnation: u16) -> Self {
        Self { last: Token::new(incarnation, 0), ..Self::default() }
    }

    fn insert(&mut self, life: Life, name: Option<&str>) -> Token {
        self.last.0 += 1;
        self.held.insert(self.last, Lease { life, name: name.map(Into::into), children: BTreeSet::new() });
        self.last
    }

    pub fn open_session(&mut self, term: Duration) -> Token {
        self.insert(Life::Term(term), None)
    }

    /// A lease under `parent`. A name has one holder at a time.
    pub fn grant(&mut self, parent: Token, name: Option<&str>) -> Result<Token> {
        self.check(parent)?;
        if let Some(name) = name
            && !self.names.insert(name.into())
        {
            return Err(ErrorKind::Conflict.because(format!("the lease {name} is held elsewhere")));
        }
        let token = self.insert(Life::Parent(parent), name);
        self.held.get_mut(&parent).expect("checked above").children.insert(token);
        Ok(token)
    }

    /// Ends a lease and all under it, and returns those that were in force.
    pub fn end(&mut self, token: Token) -> Vec<Token> {
        let (mut ended, mut rest) = (Vec::new(), vec![token]);
        while let Some(token) = rest.pop() {
            let Some(lease) = self.held.remove(&token) else { continue };
            if let Life::Parent(parent) = lease.life
                && let Some(parent) = self.held.get_mut(&parent)
            {
                parent.children.remove(&token);
            }
            lease.name.map(|name| self.names.remove(&name));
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
        match self.is_held(token) {
            true => Ok(()),
            false => {
                Err(ErrorKind::Fenced.because(format!("lease {token} has ended: its holder stopped or was cut off")))
            }
        }
    }

    /// A session's term. Other leases have none.
    pub fn term(&self, token: Token) -> Option<Duration> {
        match self.held.get(&token)?.life {
            Life::Term(term) => Some(term),
            Life::Parent(_) => None,
        }
    }

    pub fn sessions(&self) -> impl Iterator<Item = (Token, Duration)> {
        self.held.keys().filter_map(|&token| Some((token, self.term(token)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_passes_on_only_when_its_holder_is_fenced() {
        let mut leases = Leases::new(1);
        let [a, b] = [(); 2].map(|()| leases.open_session(Duration::from_secs(1)));
        let first = leases.grant(a, Some("x")).unwrap();
        assert_eq!(leases.grant(b, Some("x")).unwrap_err().kind, ErrorKind::Conflict);
        leases.end(a);
        assert!(leases.grant(b, Some("x")).unwrap() > first);
        assert_eq!(leases.check(first).unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!(leases.grant(a, None).unwrap_err().kind, ErrorKind::Fenced);
    }

    #[test]
    fn a_token_that_is_yet_to_come_has_not_ended() {
        let mut leases = Leases::new(2);
        let session = leases.open_session(Duration::from_secs(1));
        leases.end(session);
        assert!(leases.has_ended(session));
        assert!(!leases.has_ended(Token(session.0 + 1)));
    }
}
