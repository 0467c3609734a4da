"""The rows for programs: the Python package, and E2B's SDK on `sandbox serve`. Our side runs on the native engine.

`clients.py` does the timing, in the environment that has those packages.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from measure import Machine, Row
from native import private_megabytes
from rows import B

KEY = "e2b_" + "0" * 40
INSPECTS = "Inspect's Docker sandbox"


def client(machine: Machine, tools: Path, *words: str, **env: str) -> Any:
    here = Path(__file__).parent
    env |= {"PYTHONPATH": str(here.parent / "python"), "AGENTNODE_BINARY": str(machine.binary)}
    return json.loads(machine.run([tools / "python/bin/python", here / "clients.py", *words], **env))


def python(machine: Machine, tools: Path) -> Iterator[Row]:
    machine.use_native_engine()
    plugins = machine.root / ".docker/cli-plugins"
    plugins.mkdir(parents=True)
    for compose in tools.glob("compose/bin/docker-compose"):
        (plugins / "docker-compose").symlink_to(compose)
    times = client(machine, tools, "python", machine.image)
    yield Row("Python: create, run one command, close", INSPECTS, "ms", 0.02, False, *times["whole"])
    yield Row("Python: one `exec`", INSPECTS, "ms", 0.05, False, *times["exec"])


@contextmanager
def serving(machine: Machine) -> Iterator[tuple[int, dict[str, str]]]:
    """Gives the server's pid, and the SDK's variables."""
    command: list[str | Path] = [machine.binary, "sandbox", "serve", "--listen=0", "--drain=0"]
    env = machine.env | {"AGENTNODE_SERVE_KEY": KEY}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().strip()
            yield server.pid, {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": KEY}
        finally:
            server.terminate()


def serve(machine: Machine, tools: Path) -> Iterator[Row]:
    machine.use_native_engine()
    with serving(machine) as (_, variables):
        times = client(machine, tools, "e2b", *machine.docker_run("true"), **variables)
    yield Row("`e2b` SDK: create, run one command, kill", B, "ms", 0.15, False, *times)

    with serving(machine) as (pid, variables):
        empty, each = private_megabytes(str(pid)), []
        for added, live in ((20, 20), (180, 200)):
            assert client(machine, tools, "fill", str(added), **variables) == live
            each.append((private_megabytes(str(pid)) - empty) / live)
    yield Row("Memory for each of 200 live sandboxes", "each of 20", "MB", 1.25, False, each[1:], each[:1])


PARTS = [python, serve]
