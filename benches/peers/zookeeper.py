"""A ZooKeeper ensemble on loopback that lasts for one run: Debian's, with its default of syncing every write."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import measure
from cluster import START_SECONDS_MAX
from measure import BenchmarkError, Command

HOST = "127.0.0.1"
MEMBERS = 3
CLIENT_PORT, QUORUM_PORT, ELECTION_PORT = 12181, 12888, 13888
SERVERS = ",".join(f"{HOST}:{CLIENT_PORT + index}" for index in range(MEMBERS))
JAR = "/usr/share/java/zookeeper.jar"
# The sample configuration's timings, and what it takes to run three on one machine and reach no other.
SETTINGS = {
    "tickTime": 2000,
    "initLimit": 10,
    "syncLimit": 5,
    "maxClientCnxns": 0,
    "clientPortAddress": HOST,
    "admin.enableServer": "false",
    **{f"server.{index + 1}": f"{HOST}:{QUORUM_PORT + index}:{ELECTION_PORT + index}" for index in range(MEMBERS)},
}


@contextmanager
def start(scratch: Path) -> Iterator[list[psutil.Process]]:
    with ExitStack() as stack:
        members = [stack.enter_context(_member(index, scratch)) for index in range(MEMBERS)]
        deadline = time.monotonic() + START_SECONDS_MAX
        while sorted(_mode(member, index) for index, member in enumerate(members)) != ["follower"] * 2 + ["leader"]:
            if time.monotonic() > deadline:
                log = (scratch / "zookeeper-0/log").read_bytes()
                raise measure.failure(["java", JAR], "did not elect a leader", log)
            time.sleep(0.1)
        yield members


def leader(members: list[psutil.Process]) -> psutil.Process:
    for index, member in enumerate(members):
        if _mode(member, index) == "leader":
            return member
    raise BenchmarkError("ZooKeeper has no leader")


def _mode(member: psutil.Process, index: int) -> str:
    address = (HOST, CLIENT_PORT + index)
    # Only its own socket is asked, so that another program on the same port is never taken for it.
    with suppress(OSError, psutil.Error):
        if any(each.laddr == address and each.status == psutil.CONN_LISTEN for each in member.net_connections()):
            with socket.create_connection(address, timeout=5) as connection:
                connection.sendall(b"srvr")
                for line in connection.makefile():
                    if line.startswith("Mode: "):
                        return line.split()[1]
    return ""


@contextmanager
def _member(index: int, scratch: Path) -> Iterator[psutil.Process]:
    directory = scratch / f"zookeeper-{index}"
    directory.mkdir()
    (directory / "myid").write_text(str(index + 1))
    settings = {**SETTINGS, "dataDir": directory, "clientPort": CLIENT_PORT + index}
    (directory / "zoo.cfg").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    # zkServer.sh gives it this heap.
    java = ["java", "-Xmx1000m", "-Djava.net.preferIPv4Stack=true", "-cp", JAR]
    command: Command = [*java, "org.apache.zookeeper.server.quorum.QuorumPeerMain", "zoo.cfg"]
    with (directory / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield psutil.Process(server.pid)
    finally:
        server.kill()
        server.wait()
