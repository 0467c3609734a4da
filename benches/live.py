"""Working in a running turn, and starting one on a cached setup."""

from __future__ import annotations

import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import Machine, Row
from rows import GIB, SERVERS, make_repository, server

SETUP_FILES = 30_000
REQUESTS = "1100"
WARM_UP = 100


@contextmanager
def turn_and_container(machine: Machine) -> Iterator[tuple[str, str]]:
    """Each has a volume at /workspace, so that both write to the same disk."""
    turn = machine.agentnode("start", f"--file={SERVERS}:/tmp/").strip()
    container = machine.run(machine.docker_run("sleep", "3600", options=["-d", "-v", "/workspace"])).strip()
    try:
        yield turn, container
    finally:
        machine.run(["docker", "kill", container])
        machine.agentnode("stop", turn)


def joining(machine: Machine, turn: str, container: str) -> Row:
    return machine.interleave(
        Row("`exec TURN -- true`", "`docker exec`", "ms", 0.15),
        30,
        lambda: machine.agentnode("exec", turn, "--", "true"),
        lambda: machine.run(["docker", "exec", container, "true"]),
    )


def copying(machine: Machine, turn: str, container: str) -> Iterator[Row]:
    def copy(source: str, destination: str) -> float:
        """Returns its peak memory, in MB."""
        machine.run(["/usr/bin/time", "-f%M", f"-o{machine.root}/peak", machine.binary, "cp", source, destination])
        return int((machine.root / "peak").read_text()) / 1000

    def docker_cp(source: str, destination: str) -> float:
        return machine.milliseconds(lambda: machine.run(["docker", "cp", source, destination]))

    for name, size in (("small", GIB // 100), ("large", GIB)):
        machine.run(["sh", "-ec", f"head -c {size} /dev/urandom > {name}"])

    def remove_copies() -> None:
        machine.agentnode("exec", turn, "--", "rm", "-f", "large")
        machine.run(["docker", "exec", container, "rm", "-f", "/workspace/large"])
        machine.run(["sh", "-ec", "rm -f ours theirs; sync"])

    inward, outward = (Row(f"`cp` of 1 GiB, {way}", "`docker cp`", "ms", 1.2) for way in ("in", "out"))
    for _ in range(5):
        remove_copies()
        inward.theirs.append(docker_cp("large", f"{container}:/workspace/"))
        outward.theirs.append(docker_cp(f"{container}:/workspace/large", "theirs"))
        remove_copies()
        inward.ours.append(machine.milliseconds(lambda: copy("large", f"{turn}:/workspace/")))
        outward.ours.append(machine.milliseconds(lambda: copy(f"{turn}:/workspace/large", "ours")))
    machine.run(["cmp", "large", "ours"])
    yield from (inward, outward)
    small, large = (max(copy(name, f"{turn}:"), copy(f"{turn}:{name}", "ours")) for name in ("small", "large"))
    yield Row("The memory of `cp`, 1 GiB each way", "a hundredth of that", "MB", 1.25, ours=[large], theirs=[small])


def port(machine: Machine, turn: str) -> Row:
    row = Row("Latency added by a published port", "its bound", "ms", 1)
    machine.agentnode("exec", turn, "--", "sh", "-c", "python3 /tmp/servers.py serve > /tmp/port &")
    while not re.fullmatch(r"\d+\n", inside := machine.agentnode("exec", turn, "--", "cat", "/tmp/port")):
        time.sleep(0.1)
    published = machine.agentnode("port", turn, inside.strip()).strip()
    with server(machine) as on_host:
        for _ in range(5):
            machine.settle()
            plain, carried = (
                json.loads(machine.run([sys.executable, SERVERS, "get", address, REQUESTS]))[WARM_UP:]
                for address in (f"127.0.0.1:{on_host}", published)
            )
            row.ours += [it - statistics.median(plain) for it in carried]
    row.theirs = [1.0]
    return row


def live(machine: Machine, _: Path) -> Iterator[Row]:
    with turn_and_container(machine) as (turn, container):
        yield joining(machine, turn, container)
        yield port(machine, turn)
        yield from copying(machine, turn, container)


def setup(machine: Machine, _: Path) -> Iterator[Row]:
    (machine.project / ".gitignore").write_text("deps/\n")
    (machine.project / "install.py").write_text(
        "import os\n"
        f"for number in range({SETUP_FILES}):\n"
        "    os.makedirs(f'deps/{number // 10}', exist_ok=True)\n"
        "    open(f'deps/{number // 10}/{number}', 'w').write(str(number).ljust(4000))\n"
    )
    make_repository(machine, 100)
    (machine.root / "setup.toml").write_text("[setup]\nrun = 'python3 install.py'\nfiles = ['install.py']")
    last = f"deps/{SETUP_FILES // 10 - 1}/{SETUP_FILES - 1}"
    yield machine.interleave(
        Row(f"A turn on a cached setup of {SETUP_FILES:,} files", "with no setup", "ms", 2),
        9,
        lambda: machine.agentnode("run", "--workspace=.", "--policy=../setup.toml", "--", "test", "-s", last),
        lambda: machine.agentnode("run", "--workspace=.", "--", "test", "-s", "install.py"),
    )
