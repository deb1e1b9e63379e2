//! Puts the load of `shardmill bench coord` on a ZooKeeper ensemble, and prints the same JSON.

use clap::Parser;
use futures::stream::{self, BoxStream, StreamExt};
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_bench::coordination::{self, Amount, Coordinated};
use std::time::Duration;
use zookeeper_client::{Acls, AddWatchMode, Client, CreateMode};

const SESSION_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Parser)]
struct Arguments {
    /// HOST:PORT of each member, between commas
    servers: String,
    #[command(flatten)]
    amount: Amount,
}

#[derive(Clone)]
struct ZooKeeper(Client);

fn failed(cause: zookeeper_client::Error) -> Error {
    ErrorKind::Other.because(cause)
}

impl Coordinated for ZooKeeper {
    async fn create(&self, path: &str) -> Result<()> {
        self.0.mkdir(path, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.map_err(failed)
    }

    /// The client reconnects by itself, and leaves it to its caller to try again.
    async fn set(&self, path: &str, data: &[u8]) -> Result<()> {
        loop {
            match self.0.set_data(path, data, None).await {
                Err(cause) if !self.0.state().is_terminated() && cause != zookeeper_client::Error::NoNode => {}
                outcome => return outcome.map(drop).map_err(failed),
            }
        }
    }

    /// An event carries no data, so each is followed by a read.
    async fn watch(&self, path: &str) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let watcher = self.0.watch(path, AddWatchMode::Persistent).await.map_err(failed)?;
        let next = async |(mut watcher, client): (zookeeper_client::PersistentWatcher, Client)| {
            let data = client.get_data(&watcher.changed().await.path).await;
            Some((data.map(|(data, _)| data).map_err(failed), (watcher, client)))
        };
        Ok(stream::unfold((watcher, self.0.clone()), next).boxed())
    }

    async fn cpu_time(&self) -> Result<Duration> {
        Ok(Duration::ZERO)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let Arguments { servers, amount } = Arguments::parse();
    let connect = async || {
        Client::connector().with_session_timeout(SESSION_TIMEOUT).connect(&servers).await.map(ZooKeeper).map_err(failed)
    };
    let phases = coordination::run(connect, &format!("/bench-{:08x}", fastrand::u32(..)), amount).await?;
    println!("{}", serde_json::json!({ "phases": phases }));
    Ok(())
}
