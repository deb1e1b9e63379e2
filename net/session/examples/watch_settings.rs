//! Follows typed settings. Try `shardmill coord set /example/settings '{"workers": 4}'` while it runs.

use shardmill_session::{ClusterFile, Control, Result};

#[derive(Debug, serde::Deserialize)]
struct Settings {
    workers: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    let file = std::env::var_os("SHARDMILL_CLUSTER").expect("SHARDMILL_CLUSTER names a cluster file");
    let control = Control::connect(&ClusterFile::load(file.as_ref())?);
    let mut watch = control.watch("/example/settings");
    loop {
        match watch.changed().await?.value.map(|value| value.json::<Settings>()) {
            Some(Ok(settings)) => println!("running {} workers", settings.workers),
            Some(Err(error)) => println!("keeping the last settings: {error}"),
            None => println!("no settings yet"),
        }
    }
}
