"""Each piece of work, beside its baseline."""

from __future__ import annotations

import json
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from measure import Machine, Row

SERVERS = Path(__file__).with_name("servers.py").resolve()
GIB = 1 << 30
B = "B: `docker run --rm`, hardened"
# The SDK's image can't be configured, and it builds on an open network, so both are done for it.
SDK = """
import sys
from agentnode_sdk.sandbox import container_backend as backend
backend._BASE_IMAGE = sys.argv.pop(1)
backend.ContainerBackend.__init__.__defaults__ = (None, backend._BASE_IMAGE)
from agentnode_sdk.cli.main import main
sys.exit(main())
"""


@contextmanager
def running(machine: Machine, command: Sequence[str | Path], **env: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command,
        cwd=machine.project,
        env=machine.env | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server(machine: Machine) -> Iterator[int]:
    with running(machine, [sys.executable, SERVERS, "serve"]) as process:
        assert process.stdout
        yield int(process.stdout.readline())


def start_up(machine: Machine, _: Path) -> Iterator[Row]:
    for work, target, warm in (("`run -- true`, no spare", 0.5, "0"), ("`run -- true`, spare ready", 0.05, "1")):
        yield machine.interleave(
            Row(work, B, "ms", target),
            30,
            lambda warm=warm: machine.agentnode("run", "--", "true", AGENTNODE_WARM=warm),  # type: ignore[misc]
            lambda: machine.run(machine.docker_run("true")),
        )


def install_toy(machine: Machine) -> None:
    (machine.project / "toy/src").mkdir(parents=True)
    (machine.project / "toy/src/toy.py").write_text("def run(text): return {'words': len(text.split())}")
    manifest = "manifest_version: '0.2'\npackage_id: toy\nversion: 1.0.0\nentrypoint: toy\n"
    (machine.project / "toy/agentnode.yaml").write_text(manifest)
    machine.agentnode("install", "./toy", "--trust", "verified")


def tool(machine: Machine, tools: Path) -> Iterator[Row]:
    install_toy(machine)
    theirs = machine.another("sdk")
    lock = json.loads((machine.project / "agentnode.lock").read_text())
    entry = lock["packages"]["toy"]
    volume = f"agentnode-pack-toy-1.0.0-{entry['artifact_hash'][7:15]}"
    entry |= {"sandboxed": True, "sandbox_volume": volume}
    (theirs.project / "agentnode.lock").write_text(json.dumps(lock))
    theirs.agentnode("lock", "seal", "--force")
    source = (machine.project / "toy/src/toy.py").read_text()
    fill = ["docker", "run", "--rm", "--network=none", "-v", f"{volume}:/v", machine.image]
    machine.run([*fill, "sh", "-c", 'echo "$0" > /v/toy.py', source])
    call = ["run", "toy:count", "--input", '{"text": "one two"}', "--json"]

    def checked(output: str) -> None:
        assert json.loads(output)["result"] == {"words": 2}, output

    try:
        yield machine.interleave(
            Row("A toy Python tool, spare ready", "`agentnode-sdk`", "ms", 0.1),
            20,
            lambda: checked(machine.agentnode(*call, AGENTNODE_WARM="1")),
            lambda: checked(theirs.run([tools / "python-sdk/bin/python", "-c", SDK, machine.image, *call])),
        )
    finally:
        machine.run(["docker", "volume", "rm", volume])


def model_call(machine: Machine, tools: Path) -> Iterator[Row]:
    row, calls, warm_up = Row("Latency added to a model call", "LiteLLM's proxy", "ms", 0.03), "110", 10
    with socket.create_server(("127.0.0.1", 0)) as free:
        proxy_port = free.getsockname()[1]
    with server(machine) as port:
        direct = f"http://127.0.0.1:{port}/v1"
        proxy: list[str | Path] = [
            tools / "litellm/bin/litellm",
            "--host=127.0.0.1",
            f"--port={proxy_port}",
            "--model=openai/gpt-4o-mini",
        ]
        offline = {"OPENAI_API_KEY": "fake", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        offline["LITELLM_DANGEROUSLY_PERMIT_WEAK_OR_UNSET_MASTER_KEY"] = "true"  # on loopback, with no key behind it
        quiet = ["sh", "-c", 'exec "$@" >/dev/null', "sh"]
        with running(machine, [*quiet, *proxy, f"--api_base={direct}"], **offline) as process:
            while process.poll() is None and socket.socket().connect_ex(("127.0.0.1", proxy_port)) != 0:
                time.sleep(0.5)
            inside = ["sh", "-c", f"python3 /tmp/servers.py call $OPENAI_BASE_URL {calls}"]
            turn = ["run", "--provider=openai", f"--file={SERVERS}:/tmp/", "--policy=./steady.toml", "--", *inside]
            # So many calls so quickly would trip a breaker.
            (machine.project / "steady.toml").write_text("breakers.tokens_per_minute = 0")
            for _ in range(5):
                machine.settle()
                plain, proxied = (
                    json.loads(machine.run([sys.executable, SERVERS, "call", url, calls]))[warm_up:]
                    for url in (direct, f"http://127.0.0.1:{proxy_port}/v1")
                )
                brokered = json.loads(machine.agentnode(*turn, OPENAI_API_KEY="fake", OPENAI_BASE_URL=direct))[warm_up:]
                row.ours += [it - statistics.median(plain) for it in brokered]
                row.theirs += [it - statistics.median(plain) for it in proxied]
    assert json.loads(machine.agentnode("spend", "--json")), "the calls were not metered"
    yield row


def download(machine: Machine, _: Path) -> Iterator[Row]:
    with server(machine) as port:
        fetch = f"curl -sf http://localhost:{port}/{GIB}"
        through_pipe = (
            f"head -c {GIB} /dev/zero | {shlex.join(machine.docker_run('sh', '-c', 'cat > /dev/null', options=['-i']))}"
        )
        row = machine.interleave(
            Row("A 1 GiB download", "the bare attach pipe", "MB/s", 0.7, at_least=True),
            5,
            lambda: machine.agentnode("run", f"--allow=localhost:{port}", "--", *fetch.split(), "-o", "/dev/null"),
            lambda: machine.run(["sh", "-ec", through_pipe]),
        )
    row.ours, row.theirs = ([GIB / 1000 / it for it in times] for times in (row.ours, row.theirs))
    yield row


def make_repository(machine: Machine, files: int) -> None:
    for number in range(files):
        file = machine.project / f"dir{number // 100}/file{number}.txt"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"{number} is the number of this file.\n".ljust(32) * 32)
    identity = "-c user.name=b -c user.email=b@localhost -c gc.auto=0"
    machine.run(["sh", "-ec", f"git init -q; git add -A; git {identity} commit -qm all; git gc -q"])


def workspace(machine: Machine, _: Path) -> Iterator[Row]:
    make_repository(machine, 20_000)
    unpack = shlex.join(machine.docker_run("tar", "-xC", "/workspace", options=["-i", "-v", "/workspace"]))
    first = Row("First copy of 20,000 files", "tar through the attach pipe", "ms", 2)
    later = Row("Next turn of a session on it", "its first copy", "ms", 0.25)
    for number in range(7):
        turn = ("run", "--workspace=.", f"--session=s{number}", "--", "true")
        first.theirs.append(machine.milliseconds(lambda: machine.run(["sh", "-ec", f"tar -c . | {unpack}"])))
        first.ours.append(machine.milliseconds(lambda turn=turn: machine.agentnode(*turn, AGENTNODE_WARM="1")))  # type: ignore[misc]
        (machine.project / "dir0/file0.txt").write_text(f"changed {number}")
        later.ours.append(machine.milliseconds(lambda turn=turn: machine.agentnode(*turn, AGENTNODE_WARM="1")))  # type: ignore[misc]
        machine.agentnode("collect", f"s{number}")
    later.theirs = first.ours
    shutil.rmtree(machine.project / ".git")
    yield from (first, later)


def many(machine: Machine, _: Path) -> Iterator[Row]:
    def at_once(command: Sequence[str | Path]) -> None:
        with ThreadPoolExecutor(50) as threads:
            list(threads.map(lambda _: machine.run(command, AGENTNODE_WARM="1"), range(50)))

    yield machine.interleave(
        Row("50 turns at once", "50 of B at once", "ms", 0.5),
        3,
        lambda: at_once([machine.binary, "run", "--", "true"]),
        lambda: at_once(machine.docker_run("true")),
    )
