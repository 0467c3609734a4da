"""The native engine's rows. Those that Docker has too are measured as there, with targets of their own."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import rows
from measure import Machine, Row
from rows import GIB, B, make_repository, server

BUBBLEWRAP = "--unshare-all --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev --tmpfs /tmp"


def native_start_up(machine: Machine, tools: Path) -> Iterator[Row]:
    yield machine.interleave(
        Row("`run -- true`, no spare", B, "ms", 0.04),
        30,
        lambda: machine.agentnode("run", "--", "true"),
        lambda: machine.run(machine.docker_run("true")),
    )
    root = machine.state / "native/images" / machine.image.removeprefix("sha256:") / "root"
    baseline: list[str | Path] = ["bwrap", "--ro-bind", root, "/", *BUBBLEWRAP.split(), "true"]
    printed = machine.run([tools / "release/examples/first_command", "31", *baseline], AGENTNODE_WARM="1")
    row = Row("`Sandbox` to its first command's end, spare ready", "bubblewrap", "ms", 1)
    for line in printed.splitlines()[1:]:
        ours, theirs = map(float, line.split())
        row.ours.append(ours)
        row.theirs.append(theirs)
    yield row


def native_many(machine: Machine, _: Path) -> Iterator[Row]:
    def at_once(command: Sequence[str | Path], count: int) -> None:
        quiet = subprocess.DEVNULL
        env = machine.env | {"AGENTNODE_WARM": "1"}
        running = [subprocess.Popen(command, env=env, stdin=quiet, stdout=quiet, stderr=quiet) for _ in range(count)]
        failures = sum(process.wait() != 0 for process in running)
        assert not failures, f"{failures} of {count} failed: {command}"

    ours: list[str | Path] = [machine.binary, "run", "--", "true"]
    fifty = partial(at_once, machine.docker_run("true"), 50)
    yield machine.interleave(
        Row("50 turns at once", "50 of B at once", "ms", 0.06), 3, partial(at_once, ours, 50), fifty
    )

    # Each B has a client, a shim and a storage process, so 500 at once can exhaust the machine's memory.
    row = Row("500 turns at once", "500 of B, 50 at once", "ms", 0.06)
    row.theirs.append(sum(machine.milliseconds(fifty) for _ in range(10)))
    row.ours.append(machine.milliseconds(partial(at_once, ours, 500)))
    yield row


def native_tool(machine: Machine, tools: Path) -> Iterator[Row]:
    for row in rows.tool(machine, tools):
        yield replace(row, target=0.05)


def native_model_call(machine: Machine, tools: Path) -> Iterator[Row]:
    for row in rows.model_call(machine, tools):
        yield replace(row, target=0.02)


def native_download(machine: Machine, _: Path) -> Iterator[Row]:
    with server(machine) as port:
        fetch = ["curl", "-sf", "-o", "/dev/null", f"http://localhost:{port}/{GIB}"]
        row = machine.interleave(
            Row("A 1 GiB download", "the same with no sandbox", "MB/s", 0.6, at_least=True),
            5,
            lambda: machine.agentnode("run", f"--allow=localhost:{port}", "--", *fetch),
            lambda: machine.run(fetch),
        )
    row.ours, row.theirs = ([GIB / 1000 / it for it in times] for times in (row.ours, row.theirs))
    yield row


def native_workspace(machine: Machine, _: Path) -> Iterator[Row]:
    make_repository(machine, 20_000)
    row = Row("A turn on 20,000 files seen before, one changed", "`git status` there", "ms", 3)
    for number in range(12):
        (machine.project / "dir0/file0.txt").write_text(f"changed {number}")
        row.theirs.append(machine.milliseconds(lambda: machine.run(["git", "status"])))
        row.ours.append(machine.milliseconds(lambda: machine.agentnode("run", "--workspace=.", "--", "true")))
    del row.ours[0], row.theirs[0]
    yield row


def private_megabytes(pid: str) -> float:
    """With that of its children."""
    sizes = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    own = sum(int(line.split()[1]) for line in sizes if line.startswith(("Private_Clean", "Private_Dirty"))) / 1000
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return own + sum(map(private_megabytes, children.split()))


def native_idle(machine: Machine, _: Path) -> Iterator[Row]:
    turns = [machine.agentnode("start").strip() for _ in range(2)]
    for turn in turns:
        machine.agentnode("exec", turn, "--", "true")
    machine.settle()
    runners = machine.run(["pgrep", "-f", f"^{machine.binary} "]).split()
    assert len(runners) == len(turns), runners
    row = Row("An idle live sandbox's private memory", "its bound", "MB", 1, theirs=[10])
    row.ours.append(max(map(private_megabytes, runners)))
    for turn in turns:
        machine.agentnode("stop", turn)
    yield row


PARTS = [native_start_up, native_many, native_tool, native_model_call, native_download, native_workspace, native_idle]
