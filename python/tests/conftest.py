"""A user's machine in a temporary directory. `scripts/test-python.sh` installs what these tests import."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("TEST_TARGET", CHECKOUT / "target"))
AGENTNODE = str(TARGET / "python/bin/agentnode")
SERVE_KEY = "e2b_" + "5f3a91c4" * 5
PROVIDER_KEY = "sk-canary-7f3a91c4e2d86b05"
KEPT_VARIABLES = ("PATH", "DOCKER_HOST", "AGENTNODE_ENGINE", "KUBECONFIG", "PYTEST_CURRENT_TEST")


def eventually(holds, within=30):
    deadline = time.monotonic() + within
    while not (value := holds()):
        assert time.monotonic() < deadline, f"not within {within} s"
        time.sleep(0.02)
    return value


def processes_with(words):
    """On this machine, containers' included."""
    found = []
    for line in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if words.encode() in line.read_bytes().replace(b"\0", b" "):
                found.append(int(line.parent.name))
    return found


def long_sleep():
    """A command that no other test has."""
    return f"sleep 1000.{time.monotonic_ns()}"


class Node:
    """Its turns run on the native engine, unless TEST_ENGINE is `docker`."""

    def __init__(self, root):
        self.root, self.state, self.project = root, root / "state", root / "project"
        for directory in (self.state / "policies", self.project, root / "home"):
            directory.mkdir(parents=True)
        shutil.copy(TARGET / "state/images.json", self.state)
        if os.environ.get("TEST_ENGINE") != "docker":
            (self.state / "native/images").mkdir(parents=True)
            for image in (TARGET / "state/native/images").iterdir():
                (self.state / "native/images" / image.name).symlink_to(image)
        self.env = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        self.env |= {"HOME": str(root / "home"), "AGENTNODE_CONFIG": str(self.state), "AGENTNODE_WARM": "0"}

    def host(self, script):
        return subprocess.run(
            ["bash", "-ec", script], env=self.env, cwd=self.project, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def agentnode(self, words):
        return self.host(f"{AGENTNODE} {words}")

    def write(self, path, content):
        (self.project / path).parent.mkdir(parents=True, exist_ok=True)
        (self.project / path).write_text(content)

    def commit(self):
        self.host("git init -qb main; git add -A; git -c user.name=t -c user.email=t@localhost commit -qm first")

    def receipt(self, turn):
        return json.loads((self.state / f"receipts/{turn}.json").read_text())

    def containers(self):
        file = self.state / "owner"
        place = os.fsencode(self.state) + file.stat().st_ino.to_bytes(8)
        owner = hashlib.sha256(file.read_bytes() + place).hexdigest()[:16]
        on_docker = self.host(f"docker ps --all --quiet --filter label=agentnode.owner={owner}").split()
        return on_docker + [path.name for path in self.state.glob("native/containers/*")]

    def install(self, slug, code, manifest="", trust="verified"):
        head = f"manifest_version: '0.2'\npackage_id: {slug}\nversion: 1.0.0\nentrypoint: toy\n"
        self.write(f"{slug}/agentnode.yaml", head + manifest)
        self.write(f"{slug}/src/toy.py", code)
        self.agentnode(f"install ./{slug} --trust {trust} --yes")


@contextlib.contextmanager
def new_node():
    """This process then has none of the machine's keys or settings."""
    root = Path(tempfile.mkdtemp()).resolve()
    node = Node(root)
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            patch.delenv(name)
        for name, value in node.env.items():
            patch.setenv(name, value)
        patch.chdir(node.project)
        try:
            yield node
        finally:
            node.agentnode("gc --all --unapplied >/dev/null 2>&1 || true")
            shutil.rmtree(root, ignore_errors=True)


@pytest.fixture
def node():
    with new_node() as node:
        yield node


@pytest.fixture(scope="module")
def shared_node():
    with new_node() as node:
        yield node


@contextlib.contextmanager
def scripted_provider(*options):
    command = [sys.executable, CHECKOUT / "tests/stack/scripted_provider.py", *options, "--key-from", "KEY"]
    with subprocess.Popen(command, env={"KEY": PROVIDER_KEY}, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@contextlib.contextmanager
def serving(node, *options, env=None):
    """Gives the server's process, which has its `url`."""
    command = [AGENTNODE, "sandbox", "serve", "--listen", "127.0.0.1:0", *options]
    variables = {**node.env, "AGENTNODE_SERVE_KEY": SERVE_KEY, **(env or {})}
    with subprocess.Popen(command, env=variables, cwd=node.project, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.url = server.stdout.readline().strip()
            assert server.url.startswith("http")
            with pytest.MonkeyPatch.context() as patch:
                for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
                    patch.setenv(name, server.url)
                patch.setenv("E2B_API_KEY", SERVE_KEY)
                yield server
        finally:
            server.send_signal(2)
            server.wait(60)
