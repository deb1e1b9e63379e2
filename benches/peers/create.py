"""One timed run of creating small files: as many as the input has pieces of `FILE_BYTES`."""

import json
from pathlib import Path

import cluster
import measure
import seaweedfs
from measure import BenchmarkError, Command, Sample

FILE_BYTES = 1024
CLIENTS = 16
WARM_UP_FILES = 2000
CHECKED_FILES = 20


def ours(shardmill: Path, source: Path, scratch: Path) -> Sample:
    count = source.stat().st_size // FILE_BYTES
    with cluster.start(shardmill, scratch) as nodes:
        measure.settle(source)
        whole, (phase,) = nodes.bench("create", "--files", str(count), "--file-size", "1KiB", "--clients", str(CLIENTS))
    if phase["operations"] != count:
        raise BenchmarkError(f"`bench create` made {phase['operations']} of {count} files")
    assert whole.cpu_seconds is not None
    return _sample(count, phase["seconds"], whole.cpu_seconds)


def weed(source: Path, scratch: Path) -> Sample:
    """SeaweedFS does less for durability: `fsync=true` syncs one replica of three, and not the name."""
    content = source.read_bytes()
    count = len(content) // FILE_BYTES
    with seaweedfs.start(scratch) as servers:
        _wrk("/warm-up", source, min(count, WARM_UP_FILES))
        measure.settle(source)
        before = measure.cpu_seconds(servers)
        seconds, client_cpu_seconds = _wrk("/files", source, count)
        cpu_seconds = client_cpu_seconds + measure.cpu_seconds(servers) - before
        for number in range(count, 0, -max(1, count // CHECKED_FILES)):
            seaweedfs.check(f"/files/{number}", content[(number - 1) * FILE_BYTES : number * FILE_BYTES])
    return _sample(count, seconds, cpu_seconds)


def _wrk(directory: str, source: Path, count: int) -> tuple[float, float]:
    """Returns the seconds that the files took, and wrk's own CPU seconds."""
    load = ["--threads=1", f"--connections={CLIENTS}", "--duration=30m", "--timeout=60s"]
    script = ["--script", str(Path(__file__).with_suffix(".lua"))]
    command: Command = ["wrk", *load, *script, seaweedfs.FILER + directory, "--", source, str(FILE_BYTES), str(count)]
    client, printed = measure.run(command)
    summary = json.loads(printed.splitlines()[-1])
    if summary["failures"] or summary["answered"] != count:
        raise measure.failure(command, "did not create every file", printed.encode())
    assert client.cpu_seconds is not None
    return summary["seconds"], client.cpu_seconds


def _sample(count: int, seconds: float, cpu_seconds: float) -> Sample:
    details = {"files per s": count / seconds, "CPU ms per file": 1000 * cpu_seconds / count}
    return Sample(seconds, details=details)
