"""One timed run of a shuffle of 100-byte records, as many bytes as the input has."""

import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

import cluster
import contenders
import engines
import measure
from cluster import REPLICAS
from measure import MIB, Sample

CLIENTS = 4
# Each node's --memory is this share of the data, so that the data is ten times that of all three.
MEMORY_SHARE = 1 / (10 * REPLICAS)
MEMORY_MIB_MIN = 48
WRITING, READING = "writing, MiB/s", "reading, MiB/s"
FIRST = "the first shuffle, s"
PEAK = "a node's peak RSS over its --memory"


def in_memory(shardmill: Path, fan_out: int, source: Path, scratch: Path) -> Sample:
    """The second of two shuffles on the same nodes, as for Spark. The first is reported too."""
    with cluster.start(shardmill, scratch) as nodes:
        measure.settle(source)
        first = _phases(nodes, source.stat().st_size, fan_out, fan_out)
        # The nodes free it at their next heartbeat.
        measure.settle(source)
        second = _phases(nodes, source.stat().st_size, fan_out, fan_out)
    details = {FIRST: sum(phase["seconds"] for phase in first), "reading, s": second[1]["seconds"]}
    return Sample(sum(phase["seconds"] for phase in second), details=details)


def spark(source: Path, scratch: Path) -> Sample:
    measure.settle(source)
    _, printed = measure.run([sys.executable, engines.__file__, "spark-shuffle", source, scratch / "output", scratch])
    first, second = map(float, printed.split()[-2:])
    return Sample(second, details={FIRST: first})


def on_disk(shardmill: Path, partitions: int, source: Path, scratch: Path) -> Sample:
    """Twice the input's bytes. Spills bypass the page cache, as fio does."""
    size = 2 * source.stat().st_size
    memory = max(MEMORY_MIB_MIN, int(size * MEMORY_SHARE / MIB))
    with cluster.start(shardmill, scratch, options=["--memory", f"{memory * REPLICAS}MiB"]) as nodes:
        measure.settle(source)
        push, read = _phases(nodes, size, 200, partitions, "--reducers", "200")
        peak = _peak_rss_bytes(nodes.up.children())
    details = {
        WRITING: push["mib_per_second"],
        READING: read["mib_per_second"],
        "mean disk write, KiB": (push["mean_disk_io_bytes"] or 0) / 1024,
        "mean disk read, KiB": (read["mean_disk_io_bytes"] or 0) / 1024,
        PEAK: peak / (memory * MIB),
    }
    return Sample(push["seconds"] + read["seconds"], details=details)


def fio(source: Path, scratch: Path) -> Sample:
    """Two files of the input's size, written and then read."""
    measure.settle(source)
    write, read = (contenders.fio(direction, 2, source, scratch).seconds for direction in ("write", "read"))
    mib = 2 * source.stat().st_size / MIB
    return Sample(write + read, details={WRITING: mib / write, READING: mib / read})


def _phases(nodes: cluster.Cluster, size: int, maps: int, partitions: int, *more: str) -> list[dict[str, float]]:
    shape = ["--size", str(size), "--maps", str(maps), "--partitions", str(partitions), "--clients", str(CLIENTS)]
    return nodes.bench("shuffle", *shape, *more)[1]


def _peak_rss_bytes(processes: Iterable[psutil.Process]) -> int:
    lines = (line for each in processes for line in Path(f"/proc/{each.pid}/status").read_text().splitlines())
    return max(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
