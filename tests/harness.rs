//! A working directory to run commands in, and clusters of real processes inside it.

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use shardmill_base::processes::children;
use shardmill_session::ClusterFile;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub const BINARY: &str = env!("CARGO_BIN_EXE_shardmill");
const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Runs an async test's body, which fails if it takes too long.
pub fn block_on<T>(body: impl Future<Output = shardmill_base::Result<T>>) -> T {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, body).await }).expect("it ends").unwrap()
}

/// A child that is killed if its test ends first.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, signal).unwrap();
        // On a busy machine its other threads run on, until the one that was picked has taken the signal.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        }
    }

    /// Closes its standard input, and checks that it succeeds.
    #[track_caller]
    pub fn succeed(mut self) {
        self.0.stdin.take();
        let (code, errors) = self.finish();
        assert_eq!(code, Some(0), "{errors}");
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        std::io::Write::write_all(self.0.stdin.as_mut().unwrap(), bytes).unwrap();
    }

    /// Its exit code, and its standard error if that was piped.
    pub fn finish(mut self) -> (Option<i32>, String) {
        let errors = self.0.stderr.take().map(|errors| std::io::read_to_string(errors).unwrap());
        (self.0.wait().unwrap().code(), errors.unwrap_or_default())
    }

    pub fn children(&self) -> Vec<Pid> {
        children(self.0.id()).into_iter().flat_map(|pid| Pid::from_raw(pid as i32)).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Commands run here, and spill here. It is on the build's disk, because /tmp may be memory.
pub struct Workspace(tempfile::TempDir);

impl Workspace {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The whole lines so far of a file that may not exist yet.
    pub fn lines(&self, name: &str) -> Vec<String> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n').filter_map(|line| Some(line.strip_suffix('\n')?.into())).collect()
    }

    /// Hidden ones too.
    pub fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A shell command line, in which `shardmill` replaces the shell with the binary under test, `$SHARDMILL`.
    /// `$PROGRAM` is a user's job program.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("shardmill() {{ exec \"$0\" \"$@\"; }}; {line}"), BINARY])
            .current_dir(self.0.path());
        command
            .env("LC_ALL", "C")
            .env("TMPDIR", self.0.path())
            .env_remove("SHARDMILL_LOG")
            .env_remove("RUST_BACKTRACE")
            .env_remove("SHARDMILL_FENCE")
            .stdin(Stdio::null());
        command.env("SHARDMILL_CLUSTER", self.path("cluster.toml")).env("SHARDMILL", BINARY);
        // Tasks leave marks in the workspace, so they must be the tests' own user even if that is root.
        command.envs(rustix::process::geteuid().is_root().then_some(("SHARDMILL_NODE_TASK_USER", "root")));
        command.env("PROGRAM", PathBuf::from(BINARY).with_file_name("examples/test-jobs"));
        command
    }

    /// Runs in the background, with its standard input and error piped.
    pub fn start(&self, line: &str) -> Process {
        Process::start(self.command(line).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()))
    }

    /// Standard output, of a command that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> Vec<u8> {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "`{line}` ended with {status}: {}", String::from_utf8_lossy(&stderr));
        stdout
    }

    pub fn succeeds(&self, line: &str) -> bool {
        self.command(line).output().unwrap().status.success()
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        String::from_utf8(self.run(line)).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_slice(&self.run(&format!("{line} --json"))).unwrap()
    }

    /// Checks that a command prints exactly `expected`, without printing megabytes if it does not.
    #[track_caller]
    pub fn prints(&self, line: &str, expected: &[u8]) {
        let printed = self.run(line);
        let same = printed.iter().zip(expected).take_while(|(a, b)| a == b).count();
        assert!(printed == expected, "`{line}` gave {} bytes, not {}; {same} agree", printed.len(), expected.len());
    }

    /// Checks that a command exits with `code`, and gives one message that holds `cause`.
    #[track_caller]
    pub fn fails(&self, line: &str, code: i32, cause: &str) {
        let message = self.complaint(line, code);
        assert!(message.contains(cause) && message.lines().count() == 1, "`{line}` said: {message}");
    }

    /// Standard error, of a command that must exit with `code`.
    #[track_caller]
    pub fn complaint(&self, line: &str, code: i32) -> String {
        let Output { status, stderr, .. } = self.command(line).output().unwrap();
        let message = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(code), "`{line}` ended with {status}: {message}");
        message.into()
    }
}

/// Nodes that a test can kill and restart. The first are the control members.
pub struct Cluster {
    pub nodes: Vec<Option<Process>>,
    /// A loopback address of its own, so that tests which run side by side never race for a port.
    host: String,
    pub workspace: Workspace,
    /// Nodes listen this many ports above their addresses, where proxies stand.
    pub listen_offset: usize,
}

impl std::ops::Deref for Cluster {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Cluster {
    pub const SMALL_NODE: &str = "--shards 1 --memory 64MiB";

    /// In `options`, `$N` is each node's number.
    pub fn start(nodes: usize, options: &str) -> Self {
        Self::with_members(nodes, 1, options)
    }

    pub fn with_members(nodes: usize, members: usize, options: &str) -> Self {
        let mut cluster = Self::stopped(nodes, members);
        cluster.start_stopped_nodes(options);
        cluster
    }

    pub fn stopped(nodes: usize, members: usize) -> Self {
        static CLUSTERS: AtomicU32 = AtomicU32::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        let host = format!("127.{high}.{low}.{}", CLUSTERS.fetch_add(1, Relaxed));
        let cluster =
            Self { nodes: (0..nodes).map(|_| None).collect(), host, workspace: Workspace::new(), listen_offset: 0 };
        let members: Vec<_> = (0..members).map(|member| cluster.address(member)).collect();
        cluster.run(&format!("shardmill init cluster.toml --control {}", members.join(",")));
        cluster
    }

    pub fn cluster_file(&self) -> ClusterFile {
        ClusterFile::load(&self.path("cluster.toml")).unwrap()
    }

    pub fn address(&self, node: usize) -> String {
        format!("{}:{}", self.host, 17400 + node)
    }

    pub fn node_command(&self, node: usize, options: &str) -> String {
        let (listen, address) = (self.address(node + self.listen_offset), self.address(node));
        let advertise = if listen == address { String::new() } else { format!("--advertise {address}") };
        format!("N={node}; shardmill node --dir node-{node} --listen {listen} {advertise} {options}")
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node] = None;
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        self.nodes[node].as_ref().unwrap().signal(signal);
    }

    /// Starts a node, or one more, and does not wait for it.
    pub fn launch(&mut self, node: usize, options: &str) {
        let line = format!("{} --first-core {node} 2>>node-{node}.log", self.node_command(node, options));
        self.nodes.resize_with(self.nodes.len().max(node + 1), || None);
        self.nodes[node] = Some(Process::start(&mut self.command(&line)));
    }

    pub fn start_stopped_nodes(&mut self, options: &str) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_none() {
                self.launch(node, options);
            }
        }
        self.run(&format!("shardmill cluster wait --nodes {} --timeout 60s", self.nodes.len()));
        let pids: Vec<_> = self.nodes.iter().flatten().map(|node| node.0.id()).collect();
        eventually("the new processes have joined", || {
            self.statuses().iter().filter(|it| it["live"] == true && pids.iter().any(|&pid| it["pid"] == pid)).count()
                == pids.len()
        });
    }

    pub fn status(&self) -> Value {
        self.json("shardmill cluster status")
    }

    /// Of the nodes, in their order.
    pub fn statuses(&self) -> Vec<Value> {
        self.status()["nodes"].as_array().unwrap().clone()
    }

    pub fn node_at(&self, address: &Value) -> usize {
        (0..self.nodes.len()).find(|&node| *address == self.address(node)).unwrap()
    }

    pub fn leader(&self) -> usize {
        self.node_at(
            &self.status()["members"].as_array().unwrap().iter().find(|it| it["role"] == "leader").unwrap()["address"],
        )
    }

    /// The nodes that have a sound replica, for each of a file's blocks.
    pub fn holders(&self, path: &str) -> Vec<Vec<usize>> {
        let blocks = self.json(&format!("shardmill fs blocks {path}"));
        let of_block = |block: &Value| {
            let mut nodes: Vec<_> = block["replicas"].as_array().unwrap().iter().map(|it| self.node_at(it)).collect();
            nodes.sort();
            nodes
        };
        blocks.as_array().unwrap().iter().map(of_block).collect()
    }

    /// Until every replica that files want has been read and found sound, and running nodes hold `replicas` in all.
    #[track_caller]
    pub fn wait_until_healed(&self, replicas: usize) {
        eventually("every block has its replicas, and no more", || {
            let held: u64 =
                self.statuses().iter().filter(|it| it["live"] == true).flat_map(|it| it["blocks"].as_u64()).sum();
            held == replicas as u64 && self.succeeds("shardmill fs check --deep")
        });
    }

    /// Overwrites a few bytes of a node's first segment.
    pub fn corrupt(&self, node: usize, offset: usize) {
        self.run(&format!(
            "printf garbage | dd of={} bs=1 seek={offset} conv=notrunc,fsync",
            self.segment_files(node)[0]
        ));
    }

    #[track_caller]
    pub fn wait_for_log(&self, node: usize, text: &str) {
        eventually(text, || {
            fs::read_to_string(self.path(&format!("node-{node}.log"))).is_ok_and(|log| log.contains(text))
        });
    }

    /// The files under a node's `blocks` directory.
    pub fn segment_files(&self, node: usize) -> Vec<String> {
        let directory = format!("node-{node}/blocks");
        self.names(&directory).into_iter().map(|name| format!("{directory}/{name}")).collect()
    }

    pub fn wait_until_empty(&self) {
        let running = || self.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, node.as_ref()?)));
        eventually("all space is back, and no more is left of jobs than one idle task host", || {
            let is_idle = |host: &Pid| children(host.as_raw_nonzero().get() as u32).is_empty();
            let is_quiet = |hosts: Vec<Pid>| hosts.len() <= 1 && hosts.iter().all(is_idle);
            running().all(|(index, node)| self.segment_files(index).is_empty() && is_quiet(node.children()))
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in (0..self.nodes.len()).filter(|_| std::thread::panicking()) {
            eprintln!(
                "node {node}:\n{}",
                fs::read_to_string(self.path(&format!("node-{node}.log"))).unwrap_or_default()
            );
        }
    }
}
