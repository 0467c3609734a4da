"""What E2B's SDK does, sync and async. This file runs on its current release and on 2.9."""

import asyncio
import inspect
import io
import json
import os
import urllib.error
import urllib.request

import e2b
import pytest
import pytest_asyncio
from conftest import eventually, long_sleep, processes_with, serving
from e2b import CommandExitException, NotFoundException, PtySize, SandboxQuery, TimeoutException


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def until(holds):
    for _ in range(1500):
        if value := await done(holds()):
            return value
        await asyncio.sleep(0.02)
    pytest.fail("not within 30 s")


@pytest.fixture(scope="module")
def server(shared_node):
    with serving(shared_node) as server:
        yield server


@pytest.fixture(params=[e2b.Sandbox, e2b.AsyncSandbox])
def kind(request, server):
    return request.param


@pytest_asyncio.fixture(loop_scope="module")
async def box(kind):
    box = await done(kind.create(envs={"OF_BOX": "1"}))
    yield box
    await done(box.kill())


async def output_of(box, command, **options):
    return (await done(box.commands.run(command, **options))).stdout


pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_create_connect_list_and_kill(kind, shared_node):
    metadata = {"for": "a b&c=d%20é", "kind": kind.__name__}
    first, second = [await done(kind.create(metadata=metadata)) for _ in range(2)]
    other = await done(kind.create(metadata={"for": "else"}))
    pages = kind.list(query=SandboxQuery(metadata=metadata), limit=1)
    listed = []
    while pages.has_next:
        listed += await done(pages.next_items())
    assert [(one.sandbox_id, one.metadata) for one in listed] == [(one.sandbox_id, metadata) for one in (second, first)]

    await done(first.files.write("mark", "first"))
    again = await done(kind.connect(first.sandbox_id))
    assert await output_of(again, "cat mark") == "first"
    assert (await done(again.get_info())).memory_mb == 2048
    for one in (first, second, other):
        assert await done(one.is_running())
        assert await done(one.kill())
        assert not await done(one.is_running())
        assert shared_node.receipt(one.sandbox_id)["outcome"]["kind"] == "exited"
    assert not await done(kind.kill(first.sandbox_id))
    with pytest.raises(NotFoundException):
        await done(kind.connect(first.sandbox_id))
    with pytest.raises(TimeoutException):
        await output_of(first, "true")


async def test_a_sandbox_ends_at_its_timeout_unless_that_is_moved(kind):
    moved, left = [await done(kind.create(timeout=3)) for _ in range(2)]
    await done(moved.set_timeout(600))

    async def has_ended(box):
        return not await done(box.is_running())

    await until(lambda: has_ended(left))
    assert await output_of(moved, "echo here") == "here\n"
    await done(moved.set_timeout(1))
    await until(lambda: has_ended(moved))


async def test_commands_in_the_foreground(box):
    assert await output_of(box, "echo $OF_BOX $OWN $PWD", envs={"OWN": "2"}, cwd="/tmp") == "1 2 /tmp\n"
    assert await output_of(box, "cat; pwd; id -u", user="user") == "/workspace\n1000\n"
    assert await output_of(box, "python3 -c \"print('€' * 100000)\"") == "€" * 100000 + "\n"
    seen = []
    with pytest.raises(CommandExitException) as raised:
        await output_of(box, "echo out; echo err >&2; exit 3", on_stdout=seen.append)
    assert (raised.value.exit_code, raised.value.stderr, seen) == (3, "err\n", ["out\n"])
    sleep = long_sleep()
    with pytest.raises(TimeoutException):
        await output_of(box, sleep, timeout=0.5)
    eventually(lambda: not processes_with(sleep))
    with pytest.raises(e2b.SandboxException, match="not supported"):
        await output_of(box, "true", user="root")
    await output_of(box, "mkdir -p ~/.local/bin; ln -s /bin/echo ~/.local/bin/installed")
    assert await output_of(box, "installed found") == "found\n"


async def test_commands_in_the_background_and_their_stdin(box):
    reader = await done(box.commands.run("read one; echo got $one", background=True, stdin=True))
    assert [one.pid for one in await done(box.commands.list())] == [reader.pid]
    await output_of(box, f"kill -0 {reader.pid}")
    await done(reader.disconnect())
    again = await done(box.commands.connect(reader.pid))
    await done(box.commands.send_stdin(reader.pid, "é\n"))
    assert (await done(again.wait())).stdout == "got é\n"

    sleeper = await done(box.commands.run("sleep 1000", background=True))
    assert await done(box.commands.kill(sleeper.pid))
    with pytest.raises(CommandExitException):
        await done(sleeper.wait())
    assert not await done(box.commands.kill(sleeper.pid))
    assert await done(box.commands.list()) == []


async def test_a_terminal(box):
    shown = bytearray()
    is_async = isinstance(box, e2b.AsyncSandbox)
    terminal = await done(box.pty.create(PtySize(rows=24, cols=80), **({"on_data": shown.extend} if is_async else {})))
    await done(box.pty.resize(terminal.pid, PtySize(rows=30, cols=100)))
    await done(box.pty.send_stdin(terminal.pid, b"stty size; echo $((6 * 7)); exit\n"))
    await done(terminal.wait(**({} if is_async else {"on_pty": shown.extend})))
    assert b"30 100" in shown and b"42" in shown


async def test_files(box):
    files, data = box.files, os.urandom(5 << 20)
    assert (await done(files.write("deep/a.bin", data))).path == "/workspace/deep/a.bin"
    assert await done(files.read("deep/a.bin", format="bytes")) == data
    names = ['/home/user/a "b".txt', "/home/user/é\\c.txt"]
    await done(files.write_files([{"path": name, "data": name} for name in names]))
    assert [await done(files.read(name)) for name in names] == names
    await done(files.write("~/streamed", io.BytesIO(b"stream")))
    assert await output_of(box, "cat ~/streamed") == "stream"

    assert await done(files.make_dir("deep/er")) and not await done(files.make_dir("deep/er"))
    listed = await done(files.list("/workspace", depth=2))
    assert [(one.name, one.type.value) for one in listed] == [("deep", "dir"), ("a.bin", "file"), ("er", "dir")]
    info = await done(files.get_info("deep/a.bin"))
    assert (info.size, info.permissions, info.owner) == (len(data), "-rw-r--r--", "agent")
    await done(files.rename("deep", "/tmp/moved"))
    assert await done(files.exists("/tmp/moved/a.bin")) and not await done(files.exists("deep"))
    await done(files.remove("/tmp/moved"))
    with pytest.raises(NotFoundException):
        await done(files.read("/tmp/moved/a.bin"))
    with pytest.raises(e2b.SandboxException, match="Read-only"):
        await done(files.write("/usr/a", data))


async def test_a_directory_is_watched(box):
    seen = []
    is_async = isinstance(box, e2b.AsyncSandbox)
    watch = await done(box.files.watch_dir("/tmp", recursive=True, **({"on_event": seen.append} if is_async else {})))
    await output_of(box, "mkdir -p /tmp/a/b; echo >/tmp/a/b/c; echo >/tmp/d; rm /tmp/d")

    def has_all():
        seen.extend([] if is_async else watch.get_new_events())
        wanted = {("a/b/c", "create"), ("d", "write"), ("d", "remove")}
        return wanted <= {(event.name, event.type.value) for event in seen}

    await until(has_all)
    await done(watch.stop())


def get(url, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["message"]


async def test_a_port_is_reached_by_its_host_name(box, server, shared_node):
    host = box.get_host(8000)
    assert get(server.url, Host=host)[0] == 502
    await done(box.files.write("index.html", "hello"))
    await done(box.commands.run("python3 -m http.server 8000", background=True))
    await until(lambda: get(server.url, Host=host) == (200, "hello"))
    assert shared_node.host(f"curl -s {host}") == "hello"
    await done(box.kill())
    assert shared_node.receipt(box.sandbox_id)["published"][0]["connections"] == 2


async def test_what_we_dont_offer_is_said_to_be_so(box):
    for call in (box.get_metrics, getattr(box, "pause", None) or box.beta_pause):
        with pytest.raises(e2b.SandboxException, match="not supported"):
            await done(call())
