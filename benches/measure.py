"""Timing beside a baseline, and the machine on which agentnode is measured."""

from __future__ import annotations

import json
import math
import os
import shlex
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

HARDENED = shlex.split(
    "--rm --read-only --cap-drop=ALL --security-opt=no-new-privileges --user 1000:1000 --network none "
    "--pids-limit 512 --memory 2g --memory-swap 2g --log-driver none"
)


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


@dataclass
class Row:
    """One piece of work. `target` bounds the ratio of the medians: from above, or with `at_least` from below."""

    work: str
    baseline: str
    unit: str
    target: float
    at_least: bool = False
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)

    def summary(self) -> dict[str, object]:
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return {
            "work": self.work,
            "baseline": self.baseline,
            "unit": self.unit,
            "samples": len(self.ours),
            "median": statistics.median(self.ours),
            "p99": p99(self.ours),
            "baseline_median": statistics.median(self.theirs),
            "baseline_p99": p99(self.theirs),
            "ratio": ratio,
            "target": self.target,
            "at_least": self.at_least,
            "met": ratio >= self.target if self.at_least else ratio <= self.target,
        }


class Machine:
    """A state directory and a project of the benchmark's own."""

    def __init__(self, binary: Path, pins: Path, root: Path) -> None:
        self.binary, self.pins, self.root = binary, pins, root
        self.state, self.project = root / "state", root / "project"
        for directory in (self.state, self.project):
            directory.mkdir(parents=True)
        shutil.copy(pins, self.state)
        self.image: str = json.loads(pins.read_text())["pins"]["base"]["image"]
        self.env = {name: os.environ[name] for name in ("PATH", "DOCKER_HOST") if name in os.environ}
        self.env |= {"HOME": str(root), "AGENTNODE_CONFIG": str(self.state), "AGENTNODE_WARM": "0"}

    def use_native_engine(self) -> None:
        images = self.state / "native/images"
        images.mkdir(parents=True)
        digest = self.image.removeprefix("sha256:")
        (images / digest).symlink_to(self.pins.with_name("native") / "images" / digest)

    def another(self, name: str) -> Machine:
        return Machine(self.binary, self.pins, self.root / name)

    def run(self, command: Sequence[str | Path], **env: str) -> str:
        ran = subprocess.run(
            command,
            cwd=self.project,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if ran.returncode != 0:
            raise RuntimeError(f"{command} failed: {ran.stdout}{ran.stderr}")
        return ran.stdout

    def agentnode(self, *words: str, **env: str) -> str:
        return self.run([self.binary, *words], **env)

    def docker_run(self, *command: str, options: Sequence[str] = ()) -> list[str]:
        return ["docker", "run", *HARDENED, *options, self.image, *command]

    def settle(self) -> None:
        """Waits until the last run's container is gone and its spare is up, so that no run pays for another."""
        while subprocess.call(["pgrep", "-f", f"^{self.binary} after-turn"], stdout=subprocess.DEVNULL) == 0:
            time.sleep(0.02)
        time.sleep(0.25)

    def milliseconds(self, work: Callable[[], object]) -> float:
        self.settle()
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000

    def interleave(self, row: Row, rounds: int, ours: Callable[[], object], theirs: Callable[[], object]) -> Row:
        """The first round only warms the caches."""
        for _ in range(rounds + 1):
            row.theirs.append(self.milliseconds(theirs))
            row.ours.append(self.milliseconds(ours))
        del row.ours[0], row.theirs[0]
        return row

    def close(self) -> None:
        self.settle()
        self.agentnode("gc", "--all", "--unapplied")
