"""A SeaweedFS cluster on loopback that lasts for one run: a master, three volume servers and a filer."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil

import measure
from cluster import REPLICAS, START_SECONDS_MAX
from measure import BenchmarkError, Command
from options import ROOT

# Installed by benches/run.
WEED = ROOT / "target/peers/seaweedfs/bin/weed"
HOST = "127.0.0.1"
MASTER_PORT, FILER_PORT, FIRST_VOLUME_PORT = 19333, 18888, 18080
GRPC_PORT_OFFSET = 10_000
VOLUMES = 6
MASTER = f"http://{HOST}:{MASTER_PORT}"
FILER = f"http://{HOST}:{FILER_PORT}"


@contextmanager
def start(scratch: Path) -> Iterator[list[psutil.Process]]:
    master = f"-master={HOST}:{MASTER_PORT}"
    servers = [
        ("master", MASTER_PORT, ["-mdir=.", "-peers=none", "-telemetry=false", "-defaultReplication=002"]),
        *(("volume", FIRST_VOLUME_PORT + index, ["-dir=.", "-max=32", master]) for index in range(REPLICAS)),
        ("filer", FILER_PORT, [master, "-localSocket=filer.sock"]),
    ]
    with ExitStack() as stack:
        processes = [stack.enter_context(_server(role, port, flags, scratch)) for role, port, flags in servers]
        _make_volumes()
        yield processes


def check(path: str, content: bytes) -> None:
    """Reads a file of one chunk through the filer, then from each of its replicas."""
    (chunk,) = json.loads(_get(f"{FILER}{path}?metadata=true"))["chunks"]
    volume = chunk["file_id"].split(",")[0]
    locations = json.loads(_get(f"{MASTER}/dir/lookup?volumeId={volume}"))["locations"]
    replicas = {f"http://{location['url']}/{chunk['file_id']}" for location in locations}
    if len(replicas) != REPLICAS:
        raise BenchmarkError(f"SeaweedFS has {len(replicas)} replicas of {path}")
    for url in [FILER + path, *replicas]:
        if _get(url) != content:
            raise BenchmarkError(f"SeaweedFS gave the wrong bytes for {path} at {url}")


def _make_volumes() -> None:
    """A new master is slow to make them by itself, and writes fail meanwhile."""
    deadline = time.monotonic() + START_SECONDS_MAX
    while True:
        try:
            _get(f"{MASTER}/vol/grow?count={VOLUMES}")
            return
        except HTTPError:
            # It refuses until every volume server has joined.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
        return bytes(reply.read())


@contextmanager
def _server(role: str, port: int, flags: list[str], scratch: Path) -> Iterator[psutil.Process]:
    directory, log = scratch / f"{role}-{port}", scratch / f"{role}-{port}.log"
    directory.mkdir()
    command: Command = [WEED, "-logtostderr", role, f"-ip={HOST}", f"-ip.bind={HOST}", f"-port={port}", *flags]
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        process = psutil.Process(server.pid)
        # Its own sockets are watched, so that another program on the same port is never taken for it.
        wanted = {(HOST, port), (HOST, port + GRPC_PORT_OFFSET)}
        deadline = time.monotonic() + START_SECONDS_MAX
        while not wanted <= {each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN}:
            if server.poll() is not None or time.monotonic() > deadline:
                raise measure.failure(command, "did not become ready", log.read_bytes())
            time.sleep(0.05)
        yield process
    finally:
        server.kill()
        server.wait()
