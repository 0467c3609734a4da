"""What a turn costs on the cluster of `scripts/cluster.sh`. The targets only guard against a slide."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

from measure import Machine, Row

BATCH, AT_ONCE = 32, 8
PLAIN = "K: `kubectl run --rm`"


def cluster(machine: Machine, _: Path) -> Iterator[Row]:
    machine.env |= {"KUBECONFIG": os.environ["KUBECONFIG"], "AGENTNODE_ENGINE": "kubernetes"}
    machine.run(["kubectl", "create", "namespace", "strict"])
    machine.run(["kubectl", "label", "ns", "strict", "pod-security.kubernetes.io/enforce=restricted", "enforced=yes"])

    def plain_pod(_: object = None) -> None:
        options = ["--rm", "--attach", "--restart=Never", "--image-pull-policy=Never", f"--image={machine.image}"]
        machine.run(["kubectl", "run", uuid4().hex, *options, "--command", "--", "true"])

    def requests() -> int:
        lines = machine.run(["kubectl", "get", "--raw", "/metrics"]).splitlines()
        counted = (it for it in lines if re.match(r'apiserver_request_total.*resource="(pods|configmaps|events)"', it))
        return sum(int(it.rsplit(" ", 1)[1]) for it in counted)

    def batch(turns: int, at_once: int, *command: str) -> int:
        """Returns the runner's peak memory, in kilobytes."""
        (machine.project / "b.jsonl").write_text((json.dumps({"command": command}) + "\n") * turns)
        options = ["--memory", "64m", "--cpus", "0.02" if at_once > AT_ONCE else "2", "-j", str(at_once)]
        timed = ["/usr/bin/time", "-f", "%M", "-o", "peak"]
        machine.run([*timed, machine.binary, "batch", "b.jsonl", "--out", uuid4().hex, *options])
        return int((machine.project / "peak").read_text())

    def plain_pods() -> None:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(plain_pod, range(BATCH)))

    for work, target, engine in (
        ("its interfaces down", 1.5, "kubernetes"),
        ("under a NetworkPolicy", 3.5, "k8s:strict"),
    ):
        yield machine.interleave(
            Row(f"`run -- true`, {work}", PLAIN, "ms", target),
            5,
            lambda engine=engine: machine.agentnode("run", "--engine", engine, "--", "true"),  # type: ignore[misc]
            plain_pod,
        )
    times = Row(f"Each of {BATCH} turns, {AT_ONCE} at once", "the same of K", "ms", 3)
    calls = Row("API requests for each, the cluster's own included", "the same of K", "requests", 3)
    for run_all, durations, counts in (
        (lambda: batch(BATCH, AT_ONCE, "true"), times.ours, calls.ours),
        (plain_pods, times.theirs, calls.theirs),
    ):
        before = requests()
        durations.append(machine.milliseconds(run_all) / BATCH)
        time.sleep(5)
        counts.append((requests() - before) / BATCH)
    yield from (times, calls)
    few, many = ([batch(turns, turns, "sleep", "20") / 1000] for turns in (2, 32))
    yield Row("The runner's memory, 32 turns at once", "2 at once", "MB", 2, ours=many, theirs=few)
