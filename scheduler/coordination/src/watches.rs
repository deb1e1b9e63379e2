//! The leader's list of who waits for which value.
//!
//! It holds no events. A watcher says what it saw last, and gets the present view once that differs. So a slow watcher
//! costs one entry, and a new leader needs nothing from the old one.

use crate::values::parent;
use shardmill_base::limits::{MIB, SESSION_WATCHES_MAX, WATCHES_MAX};
use shardmill_base::{Budget, ErrorKind, Result, Token};
use std::collections::{BTreeSet, HashMap};

/// For the views that one session has yet to take off the wire. A larger one goes alone.
const SESSION_REPLY_BYTES: usize = MIB;

/// A path, and whether its children are watched too.
pub type Subject = (String, bool);

struct Watcher<Waker> {
    watches: HashMap<u64, (Subject, Option<Waker>)>,
    replies: Budget,
}

/// A waiting call is woken by dropping its `Waker`.
pub struct Watches<Waker> {
    sessions: HashMap<Token, Watcher<Waker>>,
    /// The watches of each path that have a waker.
    waiting: HashMap<String, BTreeSet<(Token, u64)>>,
    count: usize,
}

impl<Waker> Default for Watches<Waker> {
    fn default() -> Self {
        Self { sessions: HashMap::new(), waiting: HashMap::new(), count: 0 }
    }
}

impl<Waker> Watches<Waker> {
    /// Adds a watch or renews it. Returns the budget for its reply.
    pub fn arm(&mut self, session: Token, id: u64, subject: Subject, waker: Option<Waker>) -> Result<Budget> {
        self.remove(session, id);
        let new = || Watcher { watches: HashMap::new(), replies: Budget::new(SESSION_REPLY_BYTES) };
        let watcher = self.sessions.entry(session).or_insert_with(new);
        if watcher.watches.len() >= SESSION_WATCHES_MAX || self.count >= WATCHES_MAX {
            return Err(ErrorKind::OverQuota.because(format!(
                "{}: a session may have {SESSION_WATCHES_MAX} watches, and a cluster {WATCHES_MAX}; watch a parent instead",
                subject.0
            )));
        }
        if waker.is_some() {
            self.waiting.entry(subject.0.clone()).or_default().insert((session, id));
        }
        self.count += 1;
        watcher.watches.insert(id, (subject, waker));
        Ok(watcher.replies.clone())
    }

    pub fn remove(&mut self, session: Token, id: u64) {
        let Some(((path, _), _)) = self.sessions.get_mut(&session).and_then(|it| it.watches.remove(&id)) else {
            return;
        };
        self.count -= 1;
        if self.waiting.get_mut(&path).is_some_and(|waiting| waiting.remove(&(session, id)) && waiting.is_empty()) {
            self.waiting.remove(&path);
        }
    }

    pub fn session_ended(&mut self, session: Token) {
        let ids: Vec<_> = self.sessions.get(&session).into_iter().flat_map(|it| it.watches.keys().copied()).collect();
        ids.into_iter().for_each(|id| self.remove(session, id));
        self.sessions.remove(&session);
    }

    /// Wakes those who watch `path`, or its parent with its children.
    pub fn changed(&mut self, path: &str) {
        for (path, is_parent) in [(path, false), (parent(path), true)] {
            let Some(waiting) = self.waiting.get_mut(path) else { continue };
            waiting.retain(|(session, id)| {
                let watch = self.sessions.get_mut(session).and_then(|watcher| watcher.watches.get_mut(id));
                let ((_, with_children), waker) = watch.expect("only watches wait");
                waker.take_if(|_| *with_children || !is_parent);
                waker.is_some()
            });
            if waiting.is_empty() {
                self.waiting.remove(path);
            }
        }
    }

    pub fn wake_all(&mut self) {
        self.waiting.clear();
        self.sessions.values_mut().flat_map(|it| it.watches.values_mut()).for_each(|(_, waker)| *waker = None);
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.sessions.is_empty() && self.waiting.is_empty() && self.count == 0
    }
}
