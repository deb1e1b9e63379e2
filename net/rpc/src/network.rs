//! Finds the link to a node's shard or control side, connecting on first use.

use crate::{Calls, Credential, Link, Target, carry_calls, handshake, wire};
use futures::StreamExt;
use shardmill_base::{Error, ErrorKind};
use shardmill_shard::{Local, Runtime, Tokio};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// A set of connections, one per address and target. Clones share them.
#[derive(Clone)]
pub struct Network {
    links: Arc<Mutex<HashMap<(String, Target), Link>>>,
    dial: Arc<dyn Fn(String, Target, Calls) + Send + Sync>,
}

impl Network {
    /// Connections run on the current tokio runtime, whichever thread uses them.
    pub fn on_tokio(credential: Credential) -> Self {
        let runtime = tokio::runtime::Handle::current();
        Self::new(move |address, target, calls| {
            runtime.spawn(connect::<Tokio>(address, target, credential.clone(), calls));
        })
    }

    /// Connections run on the shard that uses them.
    pub fn on_shard(credential: Credential) -> Self {
        Self::new(move |address, target, calls| {
            shardmill_shard::spawn(connect::<Local>(address, target, credential.clone(), calls));
        })
    }

    /// Reaches only what is given to [`Self::attach`].
    pub fn in_process() -> Self {
        Self::new(|_, _, _| {})
    }

    fn new(dial: impl Fn(String, Target, Calls) + Send + Sync + 'static) -> Self {
        Self { links: Arc::default(), dial: Arc::new(dial) }
    }

    /// Calls to `target` at `address` go straight to a service in this process.
    pub fn attach(&self, address: &str, target: Target, service: Link) {
        self.links.lock().unwrap().insert((address.into(), target), service);
    }

    pub fn control(&self, address: &str) -> Link {
        self.link(address, Target::Control)
    }

    pub fn shard(&self, place: &wire::Place) -> Link {
        self.link(&place.address, Target::Shard(place.shard))
    }

    fn link(&self, address: &str, target: Target) -> Link {
        let (mut links, key) = (self.links.lock().unwrap(), (address.to_owned(), target));
        if let Some(link) = links.get(&key).filter(|link| !link.is_closed()) {
            return link.clone();
        }
        let (link, calls) = Link::new();
        (self.dial)(address.into(), target, calls);
        links.insert(key, link.clone());
        link
    }
}

async fn connect<R: Runtime>(address: String, target: Target, credential: Credential, mut calls: Calls) {
    let open = async {
        let mut socket = R::connect(&address).await.map_err(|cause| ErrorKind::Unreachable.because(cause))?;
        handshake::introduce(&mut socket, target, &credential).await?;
        Ok::<_, Error>(socket)
    };
    match R::timeout(handshake::DEADLINE, open).await.unwrap_or(Err(ErrorKind::Unreachable.because("no answer"))) {
        Ok(socket) => carry_calls::<R>(socket, &address, calls).await,
        Err(cause) => {
            let kind = if cause.kind == ErrorKind::Denied { cause.kind } else { ErrorKind::Unreachable };
            let error = kind.because(format!("cannot connect to {address}: {cause}"));
            calls.close();
            while let Some(call) = calls.next().await {
                call.responder.answer(Err(error.clone()));
            }
        }
    }
}
