"""Memory, and how cost grows with the size of the job."""

from __future__ import annotations

import json
import re
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import Machine, Row
from rows import install_toy, make_repository, server

# Times wander by a fifth from run to run.
FLAT = 1.25


def peak_megabytes(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1000


def paused_turn(machine: Machine, options: list[str], script: str) -> tuple[float, float]:
    """The runner's and the guest's peak memory, read once `script` is done."""
    command = [str(machine.binary), "run", *options, "--", "sh", "-ec", f"{script}; grep VmHWM /proc/1/status; read _"]
    with subprocess.Popen(
        command,
        cwd=machine.project,
        env=machine.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as turn:
        assert turn.stdout
        guest = peak_megabytes(turn.stdout.readline())
        runner = peak_megabytes(Path(f"/proc/{turn.pid}/status").read_text())
        turn.communicate("\n")
    return runner, guest


def memory(machine: Machine, _: Path) -> Iterator[Row]:
    with server(machine) as port:
        small, large = (
            paused_turn(machine, [f"--allow=localhost:{port}"], f"curl -sfo /dev/null localhost:{port}/{size}")
            for size in (10**8, 10**10)
        )
    for place, (who, bound) in enumerate((("runner", 30), ("guest", 5))):
        yield Row(f"The {who}'s memory, 10 GB streamed", "its bound", "MB", 1, ours=[large[place]], theirs=[bound])
        yield Row(
            f"The {who}'s memory, 10 GB streamed",
            "100 MB streamed",
            "MB",
            FLAT,
            ours=[large[place]],
            theirs=[small[place]],
        )


def fill_lockfile(machine: Machine, packages: int) -> None:
    install_toy(machine)
    path = machine.project / "agentnode.lock"
    lock = json.loads(path.read_text())
    lock["packages"] |= {f"other-{number}": lock["packages"]["toy"] for number in range(packages - 1)}
    path.write_text(json.dumps(lock))
    machine.agentnode("lock", "seal", "--force")


def fill_state(machine: Machine, turns: int) -> None:
    machine.agentnode("run", "--id=first", "--", "true")
    receipt, line = (machine.state / "receipts/first.json").read_text(), (machine.state / "audit.jsonl").read_text()
    for number in range(turns):
        (machine.state / f"receipts/old-{number}.json").write_text(receipt)
    (machine.state / "audit.jsonl").write_text(line * turns)


def growth(machine: Machine, _: Path) -> Iterator[Row]:
    jobs: list[tuple[str, int, Callable[[Machine, int], None], list[str], float, int]] = [
        ("files in a workspace", 10_000, make_repository, ["--workspace=.", "--", "true"], 10, 3),
        ("packages in a lockfile", 100, fill_lockfile, ["toy", "--input", '{"text": ""}'], 10, 10),
        ("turns in the state and the audit log", 1_500, fill_state, ["--", "true"], FLAT, 20),
    ]
    for what, size, fill, words, target, rounds in jobs:
        machines = small, large = machine.another(f"{what} small"), machine.another(f"{what} large")
        fill(small, size)
        fill(large, 10 * size)
        peaks: dict[Machine, list[float]] = {small: [], large: []}

        def run(on: Machine, words: list[str] = words, peaks: dict[Machine, list[float]] = peaks) -> None:
            timed = ["/usr/bin/time", "-f%M", f"-o{on.root}/peak", str(on.binary), "run", *words]
            on.run(timed, AGENTNODE_WARM="1")
            peaks[on].append(int((on.root / "peak").read_text()) / 1000)

        row = Row(f"{10 * size:,} {what}", f"{size:,}", "ms", target)
        yield machine.interleave(row, rounds, lambda on=large: run(on), lambda on=small: run(on))  # type: ignore[misc]
        ours, theirs = ([statistics.median(peaks[on])] for on in (large, small))
        yield Row(row.work, row.baseline, "MB", target, ours=ours, theirs=theirs)
        for on in machines:
            on.close()
