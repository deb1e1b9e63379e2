//! The caller's handle to a service, and the service's view of a call.

use crate::Trace;
use crate::wire::{self, IsRequest};
use bytes::Bytes;
use futures::channel::{mpsc, oneshot};
use shardmill_base::buffer::total_length;
use shardmill_base::limits::CALL_DEADLINE;
use shardmill_base::{Budget, Error, ErrorKind, Permit, Result};
use std::time::{Duration, Instant};

/// The calls sent through a [`Link`], in order. It ends when the last clone of the link is dropped.
pub type Calls = mpsc::UnboundedReceiver<Incoming>;

/// A handle to a service, or to one stream of a service. Only a stream has credit for payloads.
#[derive(Clone, Debug)]
pub struct Link {
    queue: mpsc::UnboundedSender<Incoming>,
    window: Budget,
    /// By default, the process's own.
    trace: Option<Trace>,
}

/// A request with what travels beside it.
#[derive(Clone)]
pub struct Call<R> {
    request: R,
    envelope: wire::RequestEnvelope,
    payload: Vec<Bytes>,
}

impl<R: IsRequest> From<R> for Call<R> {
    fn from(request: R) -> Self {
        Self { request, envelope: <_>::default(), payload: Vec::new() }.deadline(CALL_DEADLINE)
    }
}

impl<R> Call<R> {
    /// Zero waits as long as the connection lasts.
    pub fn deadline(mut self, after: Duration) -> Self {
        self.envelope.deadline_ms = after.as_millis() as u32;
        self
    }

    pub fn payload(mut self, payload: Vec<Bytes>) -> Self {
        self.payload = payload;
        self
    }

    pub fn grant(mut self, grant: Option<Box<wire::Grant>>) -> Self {
        self.envelope.grant = grant;
        self
    }

    pub fn id(mut self, id: wire::RequestId) -> Self {
        self.envelope.id = Some(id);
        self
    }

    pub fn answered_below(mut self, sequence: u64) -> Self {
        self.envelope.answered_below = sequence;
        self
    }

    pub fn origin(mut self, origin: wire::Origin) -> Self {
        self.envelope.origin = Some(origin);
        self
    }

    pub fn pinned_to(mut self, session: u64) -> Self {
        self.envelope.pinned_session = session;
        self
    }

    pub fn fences(mut self, fences: Vec<u64>) -> Self {
        self.envelope.fences = Some(fences);
        self
    }
}

impl<R: IsRequest + Clone> Call<R> {
    /// For a call that may be repeated. A connection to a machine that has lost its power fails only when it is used.
    pub async fn exchange_anew(self, link: impl Fn() -> Link) -> Result<Answer<R::Reply>> {
        let first = link();
        match first.exchange(self.clone()).await {
            Err(error) if error.kind == ErrorKind::Unreachable && first.is_closed() => link().exchange(self).await,
            answer => answer,
        }
    }
}

/// A reply with what travels beside it.
pub struct Answer<R = wire::Reply> {
    pub reply: R,
    pub payload: Vec<Bytes>,
    /// A stream that the call opened. Dropping it closes the stream.
    pub stream: Option<Link>,
    /// The service's memory for the payload, held until the payload has left the service.
    pub permit: Option<Permit>,
}

pub type Outcome = Result<Answer>;

impl Answer {
    pub fn new(reply: impl Into<wire::Reply>) -> Self {
        Self { reply: reply.into(), payload: Vec::new(), stream: None, permit: None }
    }
}

/// One call, as its service receives it.
pub struct Incoming {
    pub envelope: wire::RequestEnvelope,
    pub payload: Vec<Bytes>,
    pub responder: Responder,
}

/// Answers one call. Dropping it tells the caller that the service has gone.
pub struct Responder {
    outcome: oneshot::Sender<Outcome>,
    credit: Option<Permit>,
    deadline: Option<Instant>,
    /// The answer goes to a socket, and not straight to its caller.
    is_remote: bool,
}

impl Responder {
    pub fn reply(self, reply: Result<impl Into<wire::Reply>>) {
        self.answer(reply.map(Answer::new));
    }

    pub fn answer(self, mut outcome: Outcome) {
        // A caller in this process owns the payload at once, however late it looks.
        if let (Ok(answer), false) = (&mut outcome, self.is_remote) {
            answer.permit = None;
        }
        // The credit is back before the caller can learn that it is.
        drop(self.credit);
        let _ = self.outcome.send(outcome);
    }

    /// Answers with a stream on which the caller may have `window` bytes of payload unanswered.
    /// The service reserves that memory first, so a connection's reader never has to wait for any.
    pub fn open_stream(self, window: usize) -> Calls {
        let (stream, calls) = Link::with_window(window);
        self.answer(Ok(Answer { stream: Some(stream), ..Answer::new(()) }));
        calls
    }

    /// Whether the caller has stopped waiting.
    pub fn is_abandoned(&self) -> bool {
        self.outcome.is_canceled() || self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }
}

pub(crate) fn no_credit(bytes: usize) -> Error {
    ErrorKind::Invalid.because(format!("a payload of {bytes} bytes exceeds the stream's credit"))
}

impl Link {
    /// A link, and the queue that its service reads.
    pub fn new() -> (Self, Calls) {
        Self::with_window(0)
    }

    pub(crate) fn with_window(window: usize) -> (Self, Calls) {
        let (queue, calls) = mpsc::unbounded();
        (Self { queue, window: Budget::new(window), trace: None }, calls)
    }

    pub(crate) fn traced(&self, trace: Option<Trace>) -> Self {
        Self { trace, ..self.clone() }
    }

    /// The bytes of payload that may be unanswered at once.
    pub fn window(&self) -> usize {
        self.window.capacity()
    }

    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    /// Makes a call that needs nothing but its reply.
    pub async fn call<R: IsRequest>(&self, request: R) -> Result<R::Reply> {
        Ok(self.exchange(Call::from(request)).await?.reply)
    }

    pub async fn exchange<R: IsRequest>(&self, call: Call<R>) -> Result<Answer<R::Reply>> {
        self.send(call).await.await
    }

    /// Makes a call that opens a stream.
    pub async fn open<R: IsRequest>(&self, call: Call<R>) -> Result<Self> {
        self.exchange(call).await?.stream.ok_or_else(|| ErrorKind::Other.because("the reply opened no stream"))
    }

    /// Waits for credit and queues the call. The future that it returns gives the answer.
    pub async fn send<R: IsRequest>(&self, call: Call<R>) -> impl Future<Output = Result<Answer<R::Reply>>> + use<R> {
        let (outcome, trace) = (self.send_any(call).await, self.trace);
        async move {
            let Answer { reply, payload, stream, permit: _ } = outcome.await?;
            Ok(Answer { reply: reply.try_into()?, payload, stream: stream.map(|it| it.traced(trace)), permit: None })
        }
    }

    /// Like [`Self::send`], for a call that may get another reply than its usual one.
    pub async fn send_any<R: IsRequest>(&self, call: Call<R>) -> impl Future<Output = Outcome> + use<R> {
        let bytes = total_length(&call.payload);
        let queued = match bytes {
            0 => Ok(None),
            _ if bytes <= self.window() => Ok(Some(self.window.reserve(bytes).await)),
            _ => Err(no_credit(bytes)),
        };
        let trace = self.trace.unwrap_or_else(Trace::own).0;
        let envelope = wire::RequestEnvelope { request: call.request.into(), trace, ..call.envelope };
        let outcome = queued.map(|credit| self.enqueue(envelope, call.payload, credit, false));
        async { outcome?.await }
    }

    /// Hands a call to this link's service, which answers the original caller.
    pub fn forward(&self, call: Incoming) {
        // If the service has gone, dropping the call says so.
        let _ = self.queue.unbounded_send(call);
    }

    pub(crate) fn try_credit(&self, bytes: usize) -> Option<Permit> {
        self.window.try_reserve(bytes).filter(|permit| permit.bytes() == bytes)
    }

    pub(crate) fn enqueue(
        &self,
        envelope: wire::RequestEnvelope,
        payload: Vec<Bytes>,
        credit: Option<Permit>,
        is_remote: bool,
    ) -> impl Future<Output = Outcome> + use<> {
        let (outcome, answered) = oneshot::channel();
        let wait = Duration::from_millis(envelope.deadline_ms.into());
        let deadline = (!wait.is_zero()).then(|| Instant::now() + wait);
        self.forward(Incoming { envelope, payload, responder: Responder { outcome, credit, deadline, is_remote } });
        async { answered.await.unwrap_or_else(|_| Err(ErrorKind::Unreachable.because("the connection is closed"))) }
    }
}
