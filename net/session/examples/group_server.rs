//! One server of a group of eight partitions. Start several, stop some, and see `shardmill group show example`.

use shardmill_session::{ClusterFile, Control, Partition, Policy, Result};

async fn serve(partition: Partition) -> Result<()> {
    let (index, path) = (partition.index(), format!("/example/handovers/{}", partition.index()));
    let handovers: u64 = partition.control().get_json(&path).await?.map_or(0, |(count, _version)| count);
    println!("serving partition {index}, after {handovers} handovers");
    partition.revoked().await;
    println!("giving up partition {index}");
    // The next owner starts only once `partition` is dropped. If it has been lost instead, this is refused.
    partition.control().set_json(&path, &(handovers + 1)).await.map(drop)
}

#[tokio::main]
async fn main() -> Result<()> {
    let file = std::env::var_os("SHARDMILL_CLUSTER").expect("SHARDMILL_CLUSTER names a cluster file");
    let control = Control::connect(&ClusterFile::load(file.as_ref())?);
    let group = control.group("example")?;
    group.configure(8, Policy::Balanced).await?;
    let mut member = group.candidate(&format!("server-{}", std::process::id()), "127.0.0.1:8080").join().await?;
    loop {
        tokio::spawn(serve(member.assigned().await?));
    }
}
