"""What the record of a turn's steps costs, on the native engine."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from measure import Machine, Row
from rows import make_repository, running

PROVIDER = Path(__file__).parents[1].resolve() / "tests/stack/scripted_provider.py"
# At each step it sends the whole conversation, and then writes one file anew and adds another.
AGENT = """
import json, os, sys, urllib.request
messages = [{"role": "user", "content": "go"}]
tools = [{"type": "function", "function": {"name": "work"}}]
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
for step in range(int(sys.argv[1])):
    body = json.dumps({"model": "gpt-5.2", "messages": messages, "tools": tools}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    for name in ("rewritten", f"added-{step}"):
        open(name, "w").write((os.urandom(32).hex() + "\\n") * 16)
    messages += [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": os.urandom(500).hex()}]
"""


@contextmanager
def provider(machine: Machine, delay: int) -> Iterator[None]:
    command: list[str | Path] = [sys.executable, PROVIDER, f"--delay={delay}", "--loop", "--tool=work", "--run={}"]
    with running(machine, command) as process:
        assert process.stdout
        machine.env |= {"OPENAI_BASE_URL": process.stdout.readline().strip() + "/v1", "OPENAI_API_KEY": "sk-bench-key"}
        yield


def turn(machine: Machine, steps: int, *options: str) -> None:
    # The same call, made again and again, would trip a breaker.
    policy = machine.root / "unbroken.toml"
    policy.write_text(
        "[breakers]\ntool_calls = 0\nrepeated_failures = 0\nstale_results = 0\ntokens_per_minute = 0\nrefusals = 0\nrounds = 0\n"
    )
    words = ["--workspace=.", "--provider=openai", f"--policy={policy}", *options]
    machine.agentnode("run", *words, "--", "python3", "-c", AGENT, str(steps))


def recording(machine: Machine, _: Path) -> Iterator[Row]:
    machine.use_native_engine()
    make_repository(machine, 20_000)
    row = Row("A 50-step turn on 20,000 files, the model answering in 1 s", "the same with `--no-record`", "ms", 1.02)
    with provider(machine, delay=1):
        turn(machine, 1)
        for _round in range(2):
            row.theirs.append(machine.milliseconds(lambda: turn(machine, 50, "--no-record")))
            row.ours.append(machine.milliseconds(lambda: turn(machine, 50)))
    yield row


def record(machine: Machine, _: Path) -> Iterator[Row]:
    machine.use_native_engine()
    make_repository(machine, 100)
    with provider(machine, delay=0):
        for steps in (500, 50):
            turn(machine, steps, f"--id=of-{steps}")
    ours, theirs = (
        sum(file.stat().st_size for file in (machine.state / "records" / name).iterdir()) / 1e6
        for name in ("of-500", "of-50")
    )
    yield Row("The record of 500 steps", "that of 50", "MB", 11, False, [ours], [theirs])
    row = Row("`show` of 500 steps", "of 50", "ms", 11)
    yield machine.interleave(
        row, 10, lambda: machine.agentnode("show", "of-500"), lambda: machine.agentnode("show", "of-50")
    )


PARTS = [recording, record]
