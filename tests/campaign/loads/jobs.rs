//! Jobs and SQL queries, whose answers come from `sort`, `uniq` and `awk`.

use super::Load;
use crate::shell::{attempt, run};
use fastrand::Rng;
use shardmill_base::{ErrorKind, Result};

/// Enough for several map tasks.
const ROWS: usize = 200_000;
/// The sleep makes tasks last long enough for faults to meet them.
const STREAM: &str = "stream --map 'sleep 0.1; cut -d, -f2' --reduce 'sleep 0.1; uniq -c'";
const QUERY: &str = "SET shardmill.distribute_from_bytes = 0; SET shardmill.partitions = 4;
    SELECT a.word, count(*) AS n, sum(b.amount) AS total FROM 'mill:/in/rows.csv' a JOIN 'mill:/in/rows.csv' b USING (id)
    GROUP BY a.word ORDER BY a.word";

/// Proof that `rows.csv` and the answers are in the directory.
pub struct Inputs(());

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Builtin,
    Sql,
}

pub struct Jobs {
    kind: Kind,
    count: usize,
    /// The outputs of those that failed, with their answers. Each must be absent or whole.
    doubts: Vec<(String, &'static str)>,
    /// The same of those that succeeded. Each must stay whole.
    published: Vec<(String, &'static str)>,
}

impl Inputs {
    pub async fn make(random: &mut Rng) -> Result<Self> {
        let row = |id| format!("{id},w{},{}\n", random.u32(..300) * random.u32(..30), random.u32(..1000));
        std::fs::write("rows.csv", format!("id,word,amount\n{}", String::from_iter((0..ROWS).map(row))))?;
        run(r#"sort rows.csv >sort.answer
            sort rows.csv | uniq -c | awk '{ print $2 "\t" $1 }' >wordcount.answer
            cut -d, -f2 rows.csv | sort | uniq -c | sort >stream.answer
            (echo word,n,total
             awk -F, 'NR > 1 { n[$2]++; sum[$2] += $3 } END { for (w in n) print w "," n[w] "," sum[w] }' rows.csv |
                sort -t, -k1,1) >sql.answer"#)
        .await;
        Ok(Self(()))
    }

    /// The first query also takes its program to the nodes.
    pub async fn upload(&self) {
        run("./shardmill fs put --block-size 512KiB rows.csv /in/rows.csv").await;
        Jobs::new(self, Kind::Sql).query().await.expect("a query on a sound cluster");
    }
}

fn check(found: &[u8], job: &str) {
    if found != std::fs::read(format!("{job}.answer")).unwrap() {
        std::fs::write(format!("{job}.wrong"), found).unwrap();
        panic!("a {job} job gave the answer in {job}.wrong");
    }
}

/// Reads an output, which is a file or a directory of parts.
async fn check_output(output: &str, job: &str) -> Result<()> {
    let (parts, order) = (if output.ends_with('/') { "*" } else { "" }, if job == "stream" { "| sort" } else { "" });
    attempt(&format!("./shardmill fs cat '{output}{parts}' {order}")).await.map(|found| check(&found, job))
}

impl Jobs {
    pub fn new(_: &Inputs, kind: Kind) -> Self {
        Self { kind, count: 0, doubts: Vec::new(), published: Vec::new() }
    }

    async fn query(&self) -> Result<&'static str> {
        check(&attempt(&format!("./shardmill sql --format csv -c \"{QUERY}\"")).await?, "sql");
        Ok("SQL")
    }
}

impl Load for Jobs {
    const NAME: &'static str = "jobs";
    const REST_MS: u64 = 1500;

    async fn step(&mut self, random: &mut Rng) -> Result<&'static str> {
        if self.kind == Kind::Sql {
            return self.query().await;
        }
        self.count += 1;
        let (job, arguments) = [("sort", "sort"), ("wordcount", "wordcount"), ("stream", STREAM)][random.usize(..3)];
        let output = format!("/out/{}{}", self.count, if random.bool() { "/" } else { "" });
        let (partitions, replicas) = (random.u8(1..12), random.u8(1..=2));
        let options = format!("--partitions {partitions} --shuffle-replicas {replicas} -o mill:{output}");
        if let Err(error) = attempt(&format!("./shardmill job run {arguments} mill:/in/rows.csv {options}")).await {
            self.doubts.push((output, job));
            return Err(error);
        }
        let checked = check_output(&output, job).await;
        assert!(checked.as_ref().err().is_none_or(|it| it.kind != ErrorKind::NotFound), "{output} is gone");
        self.published.push((output, job));
        checked.map(|()| job)
    }

    async fn audit(self) -> Result<()> {
        for (output, job) in &self.published {
            check_output(output, job).await?;
        }
        for (output, job) in &self.doubts {
            match check_output(output, job).await {
                Err(error) if error.kind == ErrorKind::NotFound => {}
                checked => checked?,
            }
        }
        Ok(())
    }
}
