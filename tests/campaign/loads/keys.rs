//! Callers who must be refused whatever else fails: revoked keys, keys outside their paths, other clusters' files, and no key.

use super::Load;
use crate::machine::host;
use crate::shell::{attempt, run};
use crate::site::{MEMBERS, NODES, address};
use fastrand::Rng;
use shardmill_base::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Keys {
    /// The cluster files that must reach nothing.
    barred: Vec<String>,
}

/// The error, which may also be that the cluster cannot be reached.
async fn check_refused(cluster_file: &str) -> Error {
    let read = attempt(&format!("./shardmill fs cat --length 1 /in/rows.csv --cluster {cluster_file}")).await;
    read.err().unwrap_or_else(|| panic!("{cluster_file} let a read through"))
}

/// The status of a read through S3 that nobody has signed.
async fn unsigned_read(node: usize) -> String {
    let url = format!("https://{}:7481/in/rows.csv", host(node));
    run(&format!("curl -sm 5 --noproxy '*' --cacert ca.pem -o /dev/null -w '%{{http_code}}' {url} || true")).await
}

impl Load for Keys {
    const NAME: &'static str = "keys";
    const REST_MS: u64 = 1500;

    async fn step(&mut self, random: &mut Rng) -> Result<&'static str> {
        let name = format!("key-{}", random.u64(..));
        match (random.u8(..6), random.choice(&self.barred)) {
            (0, _) => assert!(!unsigned_read(random.usize(..NODES)).await.starts_with('2')),
            (1..3, Some(barred)) => drop(check_refused(barred).await),
            (3, _) => {
                attempt(&format!("./shardmill key create {name} --path /files --out {name}.toml")).await?;
                self.barred.push(format!("{name}.toml"));
                return Ok("key for another path");
            }
            (4, _) => {
                run(&format!("./shardmill init {name}.toml --control {}", address(random.usize(..MEMBERS)))).await;
                self.barred.push(format!("{name}.toml"));
                return Ok("another cluster's file");
            }
            _ => {
                let read = format!("./shardmill fs cat --length 1 /in/rows.csv --cluster {name}.toml");
                attempt(&format!(
                    "./shardmill key create {name} --out {name}.toml; {read}; ./shardmill key revoke {name}"
                ))
                .await?;
                self.barred.push(format!("{name}.toml"));
                return Ok("revocation");
            }
        }
        Ok("refusal")
    }

    async fn audit(self) -> Result<()> {
        for barred in self.barred {
            let refusal = check_refused(&barred).await;
            assert!(refusal.kind == ErrorKind::Other, "{barred} was not refused, but heard: {refusal}");
            std::fs::remove_file(barred)?;
        }
        for node in 0..NODES {
            assert_eq!(unsigned_read(node).await, "403");
        }
        Ok(())
    }
}
