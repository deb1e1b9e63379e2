//! Serves HTTP for the portal, S3 and Flight SQL alike: with TLS off loopback, within limits, and with a graceful stop.

use futures::{FutureExt, future::BoxFuture};
use hyper::body::{Body, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response, service::Service};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use shardmill_base::Result;
use shardmill_rpc::tls::{self, Acceptor};
use shardmill_rpc::{Doorway, Visit};
use shardmill_shard::Tokio;
use std::{net::SocketAddr, pin::pin, time::Duration};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::either::Either;

pub use hyper_util::service::TowerToHyperService as FromTower;

const CONNECTIONS_MAX: usize = 4096;
/// How long a connection may go without a whole request head, without taking any of a reply, or without answering a ping.
const IDLE_MAX: Duration = Duration::from_secs(60);

type Socket = Either<TcpStream, Compat<tls::Encrypted<Compat<TcpStream>>>>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

tokio::task_local!(static IN_CONNECTION: ());

/// Whether the caller is serving a connection. A panic there ends only that.
pub fn is_in_connection() -> bool {
    IN_CONNECTION.try_with(|()| ()).is_ok()
}

#[derive(Clone, Copy)]
pub enum Protocol {
    Http1,
    Http2,
}

pub struct Server {
    doorway: Doorway,
    protocol: Protocol,
}

impl Server {
    pub async fn bind(address: &str, protocol: Protocol) -> Result<Self> {
        Ok(Self { doorway: Doorway::open(address, CONNECTIONS_MAX).await?, protocol })
    }

    pub fn address(&self) -> SocketAddr {
        self.doorway.address()
    }

    /// It is, if another machine could reach it.
    pub fn is_encrypted(&self) -> bool {
        !tls::is_loopback(self.address().ip())
    }

    /// `certificate` is asked for only if it is encrypted.
    pub fn with_certificate(self, certificate: impl FnOnce() -> Result<tls::Source>) -> Result<Ready> {
        let name = match self.protocol {
            Protocol::Http1 => "http/1.1",
            Protocol::Http2 => "h2",
        };
        let tls = self.is_encrypted().then(|| Acceptor::new(certificate()?)).transpose()?;
        Ok(Ready { doorway: self.doorway, protocol: self.protocol, tls: tls.map(|tls| tls.speaking(name)) })
    }
}

pub struct Ready {
    doorway: Doorway,
    protocol: Protocol,
    tls: Option<Acceptor>,
}

impl Ready {
    /// Accepts connections until `stop`, and then lets the requests that have begun finish.
    pub async fn serve<S, B>(self, service: S, stop: impl Future<Output = ()>)
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<Failure>, Future: Send + 'static>,
        S: Clone + Send + 'static,
        B: Body<Data: Send, Error: Into<Failure>> + Send + 'static,
    {
        let (open, mut stop) = (GracefulShutdown::new(), pin!(stop));
        loop {
            let (socket, mut visit) = tokio::select! {
                accepted = self.doorway.accept() => accepted,
                () = &mut stop => break,
            };
            let (protocol, tls, service, watcher) = (self.protocol, self.tls.clone(), service.clone(), open.watcher());
            tokio::spawn(async move {
                match secure(socket, &visit, tls).await {
                    Ok(socket) => {
                        visit.welcome();
                        IN_CONNECTION.scope((), protocol.serve(socket, service, watcher)).await
                    }
                    Err(error) => tracing::debug!(%error, peer = %visit.peer, "refused an HTTP connection"),
                }
            });
        }
        drop(self);
        open.shutdown().await;
    }
}

async fn secure(socket: TcpStream, visit: &Visit, tls: Option<Acceptor>) -> Result<Socket> {
    shardmill_shard::keep_lively(&socket)?;
    rustix::net::sockopt::set_tcp_user_timeout(&socket, IDLE_MAX.as_millis() as u32).map_err(std::io::Error::from)?;
    let Some(tls) = tls else { return Ok(Either::Left(socket)) };
    Ok(Either::Right(visit.in_time::<Tokio, _>(tls.accept(socket.compat())).await?.0.compat()))
}

impl Protocol {
    /// How a connection ends is its client's affair.
    fn serve<S, B>(self, socket: Socket, service: S, watcher: Watcher) -> BoxFuture<'static, ()>
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<Failure>, Future: Send + 'static>,
        S: Send + 'static,
        B: Body<Data: Send, Error: Into<Failure>> + Send + 'static,
    {
        match self {
            Self::Http1 => {
                let mut settings = http1::Builder::new();
                settings.timer(TokioTimer::new()).header_read_timeout(IDLE_MAX);
                Box::pin(watcher.watch(settings.serve_connection(TokioIo::new(socket), service)).map(drop))
            }
            Self::Http2 => {
                let mut settings = http2::Builder::new(TokioExecutor::new());
                settings.timer(TokioTimer::new()).keep_alive_interval(IDLE_MAX).keep_alive_timeout(IDLE_MAX);
                Box::pin(watcher.watch(settings.serve_connection(TokioIo::new(socket), service)).map(drop))
            }
        }
    }
}
