"""One timed run of each program. Every function takes the input and an empty scratch directory last."""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import cluster
import engines
import measure
from cluster import REPLICAS
from measure import MIB, BenchmarkError, Command, Sample

SMALL_REPEATS = 50


def embedded(shardmill: Path, job: str, memory: str | None, source: Path, scratch: Path) -> Sample:
    output, temp = scratch / "output", _temp(scratch)
    limit = ["--memory", memory] if memory else []
    measure.settle(source)
    sample, _ = measure.run([shardmill, "job", "run", job, source, "-o", output, "--temp-dir", temp, *limit])
    return replace(sample, digest=measure.digest(output))


def engine(job: str, memory: str | None, source: Path, scratch: Path) -> Sample:
    output, temp = scratch / "output", _temp(scratch)
    limit = [memory] if memory else []
    measure.settle(source)
    process, printed = measure.run([sys.executable, engines.__file__, job, source, output, temp, *limit])
    # Spark's memory is in a JVM that nobody waits for, so it goes uncounted.
    peak = None if job.startswith("spark") else process.peak_rss_bytes
    return Sample(float(printed.split()[-1]), peak_rss_bytes=peak, digest=measure.digest(output))


def gnu_sort(source: Path, scratch: Path) -> Sample:
    output = scratch / "output"
    tuning: Command = [f"--parallel={engines.CORES}", "-S", "8G", "-T", _temp(scratch)]
    measure.settle(source)
    sample, _ = measure.run(["env", "LC_ALL=C", "sort", *tuning, "-o", output, source])
    return replace(sample, seconds=sample.seconds + measure.sync(output), digest=measure.digest(output))


def small_sort(shardmill: Path, source: Path, scratch: Path) -> Sample:
    def once(output: Path) -> float:
        return measure.run([shardmill, "job", "run", "sort", source, "-o", output])[0].seconds

    return _repeat(once, source, scratch)


def small_duckdb_sort(source: Path, scratch: Path) -> Sample:
    # The native program: the package's launcher would add Python's start-up.
    duckdb = str(distribution("duckdb-cli").locate_file("duckdb_cli/duckdb"))

    def once(output: Path) -> float:
        sample, _ = measure.run([duckdb, "-no-init", "-c", engines.duckdb_sort(source, output)])
        return sample.seconds + measure.sync(output)

    return _repeat(once, source, scratch)


def cluster_sort(shardmill: Path, source: Path, scratch: Path) -> Sample:
    with cluster.start(shardmill, scratch) as nodes:
        nodes.run("fs", "put", source, "/in")
        measure.settle(source)
        sample = nodes.run("job", "run", "sort", "mill:/in", "-o", "mill:/out", "--replicas", "1")
        return replace(sample, digest=nodes.digest("/out"))


def put(shardmill: Path, source: Path, scratch: Path) -> Sample:
    with cluster.start(shardmill, scratch) as nodes:
        measure.settle(source)
        sample = nodes.run("fs", "put", "--replicas", str(REPLICAS), source, "/in")
        return replace(sample, digest=nodes.digest("/in"))


def cat(shardmill: Path, source: Path, scratch: Path) -> Sample:
    with cluster.start(shardmill, scratch) as nodes:
        nodes.run("fs", "put", "--replicas", str(REPLICAS), source, "/in")
        measure.settle(source)
        sample = nodes.run("fs", "cat", "/in")
        return replace(sample, digest=nodes.digest("/in"))


def bare_chain(program: Path, runtime: str, source: Path, scratch: Path) -> Sample:
    measure.settle(source)
    sample, _ = measure.run([program, runtime, source, scratch])
    return Sample(sample.seconds, sample.cpu_seconds)


def fio_write(source: Path, scratch: Path) -> Sample:
    measure.settle(source)
    return fio("write", REPLICAS, source, scratch)


def fio_read(source: Path, scratch: Path) -> Sample:
    # As much is written as before `fs cat`, because the disk may have a cache of its own.
    fio("write", REPLICAS, source, scratch)
    measure.settle(source)
    return fio("read", 1, source, scratch)


def fio_copy(source: Path, scratch: Path) -> Sample:
    """One job reads a file while another writes a new one, as repair does."""
    fio("write", 1, source, scratch)
    measure.settle(source)
    return fio("read", 1, source, scratch, "--name=copy", "--rw=write")


def fio(direction: str, files: int, source: Path, scratch: Path, *other_job: str) -> Sample:
    """The time for `files` times the input's bytes at fio's rate in its slower direction, without its start-up."""
    size = source.stat().st_size
    directory = str(scratch).replace(":", r"\:")
    shape = [f"--directory={directory}", f"--numjobs={files}", f"--size={round(size / MIB)}m"]
    method = ["--ioengine=io_uring", "--direct=1", "--bs=1m", "--iodepth=8", "--fallocate=native", "--end_fsync=1"]
    jobs = ["--name=fio", f"--rw={direction}", *other_job]
    _, printed = measure.run(["fio", "--output-format=json", "--group_reporting", *shape, *method, *jobs])
    # fio may print notes before its report.
    (group,) = json.loads(printed[printed.index("{") :])["jobs"]
    return Sample(files * size / min(group[each]["bw_bytes"] for each in ("read", "write") if group[each]["io_bytes"]))


def _repeat(once: Callable[[Path], float], source: Path, scratch: Path) -> Sample:
    """The median of many runs, for work too short to time once."""
    outputs = [scratch / f"output-{index}" for index in range(SMALL_REPEATS)]
    measure.settle(source)
    seconds = statistics.median(map(once, outputs))
    digests = set(map(measure.digest, outputs))
    if len(digests) > 1:
        raise BenchmarkError(f"repeated sorts of {source} gave different outputs")
    return Sample(seconds, digest=digests.pop())


def _temp(scratch: Path) -> Path:
    temp = scratch / "temp"
    temp.mkdir()
    return temp
