//! A server's side of a group: it plans if it is the oldest, takes its share, and asks for the rest back.

use super::view::{Entry, SERVER};
use super::{Assignment, Group, GroupView, Server};
use crate::{Change, Control, Hold, Lease, Value};
use shardmill_base::limits::CHANGES_MAX;
use shardmill_base::{Context, ErrorKind, Result, Token};
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

type CustomPolicy = Box<dyn FnMut(&[Server], &Assignment) -> Assignment + Send + Sync>;

/// A server that has yet to join.
pub struct Candidate {
    group: Group,
    server: Server,
    policy: Option<CustomPolicy>,
}

/// A server in a group. It joins again if its session is lost. It leaves once it and its partitions are dropped.
pub struct Member {
    partitions: mpsc::UnboundedReceiver<Result<Partition>>,
    _driver: AbortOnDropHandle<()>,
}

/// A partition that this server owns. Dropping it releases it, and until then no other server gets it, unless this
/// one's session ends.
pub struct Partition {
    index: u32,
    control: Control,
    hold: Hold,
    lease: Lease,
    /// Closed when it is wanted back.
    wanted: watch::Receiver<()>,
    _membership: Arc<Lease>,
}

/// One stay in the group.
struct Stay {
    /// The server's grant is under it.
    lease: Arc<Lease>,
    entry: Value,
    hold: Hold,
}

impl Group {
    /// `name` is unique in the group. `address` is passed on to the group's clients.
    pub fn candidate(&self, name: &str, address: &str) -> Candidate {
        let server = Server { name: name.into(), address: address.into(), prefers: Vec::new() };
        Candidate { group: self.clone(), server, policy: None }
    }
}

impl Candidate {
    /// The partitions that it would rather have, such as those whose data it has.
    pub fn prefer(mut self, partitions: impl IntoIterator<Item = u32>) -> Self {
        self.server.prefers = partitions.into_iter().collect();
        self
    }

    /// For [`super::Policy::Custom`]: gives the next assignment from the servers and the present one.
    pub fn policy(mut self, policy: impl FnMut(&[Server], &Assignment) -> Assignment + Send + Sync + 'static) -> Self {
        self.policy = Some(Box::new(policy));
        self
    }

    /// A `Conflict` if a server of that name is there, as one that has died is until its session expires.
    pub async fn join(self) -> Result<Member> {
        if self.server.name.is_empty() || self.server.name.contains('/') {
            return Err(ErrorKind::Invalid.because("a server's name must not be empty, or hold a /"));
        }
        let (stay, (sender, partitions)) = (self.enter().await?, mpsc::unbounded_channel());
        let runtime = self.group.control.runtime().clone();
        let driver = runtime.spawn(async move {
            let Err(error) = self.take_part(stay, &sender).await;
            let _ = sender.send(Err(error));
        });
        Ok(Member { partitions, _driver: AbortOnDropHandle::new(driver) })
    }

    fn entry_path(&self) -> String {
        format!("{}/{SERVER}{}", self.group.path, self.server.name)
    }

    async fn enter(&self) -> Result<Stay> {
        let (control, name) = (&self.group.control, &self.server.name);
        self.group.view().await?;
        let lease = control.lease().await?;
        let entry = Entry { server: self.server.clone(), has_policy: self.policy.is_some() };
        let entry = Change::set_json(self.entry_path(), &entry)?.granted_under(lease.token());
        let entry = control.change(entry).await.context(|| format!("cannot join as {name}"))?;
        Ok(Stay { hold: lease.session.hold(control).await?, lease: Arc::new(lease), entry })
    }

    async fn take_part(
        mut self,
        mut stay: Stay,
        sender: &mpsc::UnboundedSender<Result<Partition>>,
    ) -> Result<std::convert::Infallible> {
        let control = self.group.control.clone();
        loop {
            let Err(error) = stay.hold.during(self.serve(&stay, sender)).await.flatten();
            if stay.hold.is_held() && !control.can_outlast(Some(&stay.lease.session), &error).await {
                return Err(error);
            }
            tracing::info!(group = self.group.path, %error, "joining again");
            let mut session = stay.lease.session.clone();
            drop(stay);
            stay = loop {
                let mut watch = control.watch(&self.entry_path());
                while watch.changed().await?.value.is_some() {}
                session = control.live_session().await.map_or(session, |(session, _)| session);
                match self.enter().await {
                    Err(error) if error.kind == ErrorKind::Conflict => {}
                    Err(error) if control.can_outlast(Some(&session), &error).await => {}
                    stay => break stay?,
                }
            };
        }
    }

    /// A claim whose outcome is unknown ends the stay, which releases whatever it took.
    async fn serve(
        &mut self,
        stay: &Stay,
        sender: &mpsc::UnboundedSender<Result<Partition>>,
    ) -> Result<std::convert::Infallible> {
        let (control, me) = (self.group.control.fenced_by(Token(stay.entry.owner)), Token(stay.entry.owner));
        // A conflict means that the view is old, and so that another is coming.
        let attempt = async |changes: Vec<Change>| match control.change_all(changes).await {
            Err(error) if error.kind == ErrorKind::Conflict => Ok(Vec::new()),
            values => values,
        };
        let (mut watch, mut held) = (control.watch_children(&self.group.path), BTreeMap::new());
        loop {
            let view = GroupView::of(&self.group.path, watch.changed().await?)?;
            let custom = |servers: &_, present: &_| self.policy.as_mut().expect("it said so")(servers, present);
            if let Some(plan) = view.replan(me, custom)? {
                attempt(vec![plan]).await?;
                continue;
            }
            let Some(share) = view.share(me) else { continue };
            held.retain(|index, wanted: &mut watch::Sender<()>| {
                !wanted.is_closed() && share.binary_search(index).is_ok()
            });
            let is_free = |index: &u32| view.owners.get(*index as usize) == Some(&None) && !held.contains_key(index);
            for batch in share.iter().copied().filter(is_free).collect::<Vec<_>>().chunks(CHANGES_MAX - 1) {
                for (&index, grant) in batch.iter().zip(attempt(view.claim(&stay.entry, batch)).await?.iter().skip(1)) {
                    let (generation, (kept, wanted)) = (Token(grant.owner), watch::channel(()));
                    held.insert(index, kept);
                    let _ = sender.send(Ok(Partition {
                        index,
                        control: self.group.control.fenced_by(generation),
                        hold: stay.hold.clone(),
                        lease: control.adopt(stay.lease.session.clone(), generation),
                        wanted,
                        _membership: stay.lease.clone(),
                    }));
                }
            }
        }
    }
}

impl Member {
    /// The next partition that this server is given. After an error it is given no more.
    pub async fn assigned(&mut self) -> Result<Partition> {
        loop {
            match self.partitions.recv().await.unwrap_or_else(|| Err(ErrorKind::Cancelled.because("it left the group")))
            {
                Ok(partition) if partition.is_revoked() => {}
                partition => return partition,
            }
        }
    }
}

impl Partition {
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Higher than that of any earlier owner. It is the partition's fencing token.
    pub fn generation(&self) -> Token {
        self.lease.token()
    }

    /// A handle whose changes are refused once the partition has passed on.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// While it is held no other server has the partition, though that may be wanted back.
    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    pub fn is_revoked(&self) -> bool {
        self.wanted.has_changed().is_err() || !self.hold.is_held()
    }

    /// Ends when the partition is wanted back, or lost. Finish with it, if it is still held, and drop it.
    pub async fn revoked(&self) {
        let _ = self.hold.during(self.wanted.clone().changed()).await;
    }
}
