//! Passes lines through a shell command.

use crate::{Input, Task, Writer};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use shardmill_base::limits::KIB;
use shardmill_base::{Context, ErrorKind, Result, Tail, processes::kill_group};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, Stdio};

const BUFFER_BYTES: usize = 64 * KIB;
/// As in Hadoop Streaming: `reporter:counter:GROUP,NAME,AMOUNT`, or `reporter:status:TEXT` as a sign of life.
const REPORTS: [&str; 2] = ["reporter:counter:", "reporter:status:"];
const SIGKILL: i32 = 9;

/// A command that stops reading is judged by its exit status alone.
fn feed<T: AsRef<[u8]> + ?Sized>(task: &Task, input: Input<T>, pipe: ChildStdin) -> Result<()> {
    let mut pipe = BufWriter::with_capacity(BUFFER_BYTES, pipe);
    let fed = input.for_each(|line| Ok(pipe.write_all(line.as_ref()).and_then(|()| pipe.write_all(b"\n"))?));
    let fed = fed
        .and_then(|()| Ok(pipe.flush()?))
        .or_else(|it| if it.kind == ErrorKind::ClosedPipe { Ok(()) } else { Err(it) });
    fed.and(task.collect_counters())
}

fn collect(task: &Task, pipe: ChildStdout, output: &mut Writer<[u8]>) -> Result<()> {
    let (mut pipe, mut line, limit) =
        (BufReader::with_capacity(BUFFER_BYTES, pipe), Vec::new(), task.record_bytes_max());
    while (&mut pipe).take(limit as u64 + 1).read_until(b'\n', &mut line)? > 0 {
        if line.pop_if(|last| *last == b'\n').is_none() && line.len() > limit {
            return Err(crate::bad_record(format!(
                "a command wrote a line of over {limit} bytes; raise --memory to allow more"
            )));
        }
        task.keep_alive().and_then(|()| output.emit(&line))?;
        line.clear();
    }
    Ok(())
}

/// Passes a command's standard error on, less its reports, and returns the end of it.
fn listen(task: &Task, pipe: ChildStderr) -> Result<Tail> {
    let (mut pipe, mut line, mut tail) = (BufReader::new(pipe), Vec::new(), Tail::new(4 * KIB));
    while (&mut pipe).take(BUFFER_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
        let text = String::from_utf8_lossy(&line);
        let counted = text.strip_prefix(REPORTS[0]).and_then(|counter| counter.rsplit_once(','));
        let counted = counted.and_then(|(name, amount)| Some((name.replace(',', "."), amount.trim().parse().ok()?)));
        if counted.is_some() || text.starts_with(REPORTS[1]) {
            task.keep_alive().and(counted.map_or(Ok(()), |(name, amount)| task.count(&name, amount)))?;
        } else {
            tail.push(&line);
            let _ = io::stderr().write_all(&line);
        }
        line.clear();
    }
    Ok(tail)
}

pub fn pipe<T: AsRef<[u8]> + ?Sized>(
    task: &Task,
    line: &str,
    input: Input<T>,
    output: &mut Writer<[u8]>,
) -> Result<()> {
    let mut command = Command::new("sh");
    command
        .process_group(0)
        .args(["-c", "--", line])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.env("SHARDMILL_TASK", task.index().to_string()).env("SHARDMILL_ATTEMPT", task.attempt().to_string());
    task.side_directory().map(|directory| command.current_dir(directory));
    let mut child = command.spawn().context(|| "cannot start sh")?;
    let (id, pipes) = (child.id(), child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take()));
    let ((stdin, stdout), stderr) = pipes.expect("they were piped");
    task.vitals.adopt(id);
    // Whichever side fails must free the others.
    let stop = |_: &_| kill_group(id);
    let (fed, collected, tail) = std::thread::scope(|scope| {
        let feeder = scope.spawn(|| feed(task, input, stdin).inspect_err(stop));
        let listener = scope.spawn(|| listen(task, stderr).inspect_err(stop));
        let collected = collect(task, stdout, output).inspect_err(stop);
        let fed = feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (fed, collected, listener.join().expect("it does not panic"))
    });
    // It keeps its number until it is reaped, so it is disowned first.
    let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(Pid::from_child(&child)), exited));
    task.vitals.disown(id);
    kill_group(id);
    let status = child.wait()?;
    // A task host inherits what the command left behind.
    while waitid(WaitId::Pgid(Some(Pid::from_child(&child))), WaitIdOptions::EXITED).is_ok() {}
    let tail = collected.and(fed).and(tail)?;
    task.keep_alive()?;
    if status.success() {
        return Ok(());
    }
    let was_killed = status.signal() == Some(SIGKILL) || status.code() == Some(128 + SIGKILL);
    let hint = if was_killed { ", as when the kernel kills for lack of memory" } else { "" };
    Err(tail.quote(0, ErrorKind::Other.because(format!("the command `{line}` ended with {status}{hint}"))))
}
