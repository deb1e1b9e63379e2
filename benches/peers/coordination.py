"""One run of writes, watches and a leader's death, on three members of Shardmill or of ZooKeeper."""

import json
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

import cluster
import measure
import zookeeper
from measure import MIB, BenchmarkError, Command, Sample

VALUE_BYTES = 100
CLIENTS = 64
WATCH_P99 = "write to watcher, p99 ms"
MEMORY = "RSS of the three, MiB"
KILL_AFTER_SECONDS = 1.0


def ours(shardmill: Path, source: Path, scratch: Path) -> Sample:
    with cluster.members(shardmill, scratch) as (file, nodes):

        def leader() -> psutil.Process:
            status = json.loads(measure.run([shardmill, "cluster", "status", "--json", "--cluster", file])[1])
            address = next(member["address"] for member in status["members"] if member["role"] == "leader")
            pid = next(node["pid"] for node in status["nodes"] if node["address"] == address)
            return next(node for node in nodes if node.pid == pid)

        return _run([shardmill, "bench", "coord", "--json", "--cluster", file], source, nodes, leader)


def peer(load: Path, source: Path, scratch: Path) -> Sample:
    with zookeeper.start(scratch) as members:
        return _run([load, zookeeper.SERVERS], source, members, lambda: zookeeper.leader(members))


def _run(load: Command, source: Path, members: list[psutil.Process], leader: Callable[[], psutil.Process]) -> Sample:
    count = source.stat().st_size // VALUE_BYTES

    def phases(clients: int, writes: int, watched: int) -> list[dict[str, float]]:
        amount = ["--clients", str(clients), "--writes", str(writes), "--watched", str(max(1, watched))]
        return list(json.loads(measure.run([*load, *amount])[1])["phases"])

    # The same work once before, so that the JVM has compiled its code.
    phases(CLIENTS, count, count // 100)
    measure.settle(source)
    writes, watches = phases(CLIENTS, count, count // 100)
    memory = sum(member.memory_info().rss for member in members)

    # One client writes for about four seconds, and its longest wait is the time without service.
    lone = phases(1, 500, 1)[0]
    victim = leader()
    killer = threading.Timer(KILL_AFTER_SECONDS, victim.kill)
    killer.start()
    try:
        across = phases(1, round(4 * KILL_AFTER_SECONDS * lone["operations"] / lone["seconds"]), 1)[0]
    finally:
        killer.cancel()
    if writes["operations"] != count or across["seconds"] < KILL_AFTER_SECONDS:
        raise BenchmarkError("the load made too few writes, or ended before the leader was killed")
    details = {
        "writes per s": count / writes["seconds"],
        "write, p99 ms": writes["p99_ms"],
        "write to watcher, p50 ms": watches["p50_ms"],
        WATCH_P99: watches["p99_ms"],
        MEMORY: memory / MIB,
        "no service after the leader is killed, ms": across["max_ms"],
    }
    return Sample(writes["seconds"], details=details)
