import asyncio
import gc
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agentnode_sandbox import AsyncSandbox, CommandFailed, Error, Options, Sandbox, run, run_async
from conftest import AGENTNODE, CHECKOUT, PROVIDER_KEY, eventually, long_sleep, processes_with, scripted_provider


@pytest.fixture(scope="module")
def box(shared_node):
    with Sandbox() as box:
        yield box


def test_a_command_gets_its_words_input_directory_and_variables(box):
    done = box.exec(
        ["sh", "-c", 'cat; echo "$1 $X $PWD" >&2; exit 3', "sh", "$(a) b"], input="é", cwd="/tmp", env={"X": "x=y"}
    )
    assert (done.exit_code, done.stdout, done.stderr) == (3, "é", "$(a) b x=y /tmp\n")
    assert box.exec("printf '\\377'").stdout_bytes == b"\xff"
    with pytest.raises(CommandFailed) as raised:
        box.exec("echo no >&2; exit 7", check=True)
    assert pickle.loads(pickle.dumps(raised.value)).completed.exit_code == 7


def test_much_input_and_much_output_dont_wait_for_each_other(box):
    data = os.urandom(20 << 20)
    assert box.exec(["cat"], input=data).stdout_bytes == data
    assert box.exec(["true"], input=data).exit_code == 0
    cut = box.exec("seq 100000", max_output=7)
    assert (cut.stdout, cut.truncated) == ("100000\n", True)


def test_output_comes_while_the_command_runs(box):
    seen = []

    def note(text):
        seen.append(text)
        box.write_file("go", "")

    box.exec(r"printf 'a\342\202'; until [ -e go ]; do sleep 0.01; done; printf '\254'", on_stdout=note, timeout=60)
    assert seen == ["a", "€"]


def test_a_timeout_kills_the_command_and_the_sandbox_goes_on(box):
    sleep = long_sleep()
    done = box.exec(f"echo begun; setsid {sleep} & wait", timeout=0.5)
    assert (done.timed_out, done.exit_code, done.stdout) == (True, 124, "begun\n")
    eventually(lambda: not processes_with(sleep))
    assert not box.exec("exit 124", timeout=60).timed_out


def test_an_error_in_a_callback_kills_the_command(box):
    sleep = long_sleep()
    with pytest.raises(ZeroDivisionError):
        box.exec(f"echo; {sleep}", on_stdout=lambda _: 1 / 0)
    eventually(lambda: not processes_with(sleep))


def test_a_process_is_talked_to_signalled_and_resized(box):
    process = box.spawn("while read line; do echo got $line; done; exit 5")
    process.write("one\n")
    assert next(iter(process)).text == "got one\n"
    assert box.exec(f"kill -0 {process.pid}").exit_code == 0
    process.close_stdin()
    assert process.wait().exit_code == 5

    process = box.spawn(["sleep", "1000"])
    process.terminate()
    assert process.wait().exit_code == 128 + signal.SIGTERM

    process = box.spawn("stty size; read _; stty size", terminal=(24, 80))
    assert "24 80" in next(iter(process)).text
    process.resize(30, 100)
    eventually(lambda: "30 100" in box.exec(f"stty size </proc/{process.pid}/fd/0").stdout)
    process.write("\n")
    assert "30 100" in process.wait().stdout


def test_files_go_both_ways_and_fail_as_pythons_do(box, tmp_path):
    box.write_file("deep/a b.bin", b"\0\xff")
    assert box.read_file("/workspace/deep/a b.bin") == b"\0\xff"
    assert [(one.name, one.size, one.is_dir) for one in box.list_files("deep")] == [("a b.bin", 2, False)]
    box.write_file("~/-x", "home")
    assert box.exec("cat ~/-x").stdout == "home"
    for call, kind, code in [
        (lambda: box.read_file("absent"), FileNotFoundError, "file_not_found"),
        (lambda: box.read_file("deep"), IsADirectoryError, "is_a_directory"),
        (lambda: box.write_file("/usr/x", os.urandom(1 << 22)), PermissionError, "permission_denied"),
        (lambda: box.write_file("deep/a b.bin/c", ""), NotADirectoryError, "not_a_directory"),
        (lambda: box.read_file("/dev/zero", max_size=1 << 20), Error, "file_too_large"),
        (lambda: box.exec(["absent"]), FileNotFoundError, "command_not_found"),
        (lambda: box.exec([]), Error, "usage"),
    ]:
        with pytest.raises(kind) as raised:
            call()
        assert raised.value.code == code
    box.copy_out("deep", tmp_path / "out")
    box.copy_in(tmp_path / "out", "again")
    assert box.read_file("again/a b.bin") == b"\0\xff"


def test_a_link_in_the_sandbox_leads_to_none_of_our_files(box, tmp_path):
    (tmp_path / "ours").write_text("secret")
    box.exec(f"echo inside >/tmp/own; ln -s /tmp/own own; ln -s {tmp_path}/ours theirs", check=True)
    assert box.read_file("own") == b"inside\n"
    with pytest.raises(FileNotFoundError):
        box.read_file("theirs")


def test_a_server_that_nobody_holds_goes_on_behind_its_port(box):
    box.write_file("/tmp/site/index.html", "hello")
    box.spawn("python3 -m http.server 8123 -d /tmp/site")
    gc.collect()
    eventually(lambda: box.exec("curl -s localhost:8123").exit_code == 0)
    assert urllib.request.urlopen(f"http://{box.port(8123)}").read() == b"hello"


def test_threads_share_one_sandbox(box):
    with ThreadPoolExecutor(20) as pool:
        answers = pool.map(lambda number: box.exec(["cat"], input=str(number)).stdout, range(100))
    assert list(answers) == [str(number) for number in range(100)]


def test_changes_are_seen_and_applied_while_it_runs_and_afterwards(node):
    node.write("a.txt", "one\n")
    node.commit()
    with Sandbox(workspace=".") as box:
        assert (box.diff(), box.changes()) == ("", [])
        box.exec("echo two >>a.txt")
        assert "+two" in box.diff() and Path("a.txt").read_text() == "one\n"
        box.apply()
        box.write_file("b.bin", b"\0\1")
        box.write_file(".envrc", "evil")
    assert Path("a.txt").read_text() == "one\ntwo\n"
    assert [(one.path, one.sensitive) for one in box.changes()] == [(".envrc", True), ("b.bin", False)]
    assert b"GIT binary patch" in box.patch()
    with pytest.raises(Error) as raised:
        box.apply()
    assert raised.value.code == "apply_sensitive"
    box.apply("b.bin")
    box.discard()
    assert (Path("b.bin").exists(), Path(".envrc").exists(), box.changes()) == (True, False, [])
    assert box.receipt == node.receipt(box.id) and box.receipt["commands"] == 1
    assert node.containers() == []
    with pytest.raises(Error) as raised:
        box.exec("true")
    assert raised.value.code == "turn_ended"


def test_a_refusal_has_its_code_its_fix_and_its_receipt(node, caplog):
    with pytest.raises(Error) as raised:
        Sandbox(image="absent")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.retryable, error.receipt["outcome"]["kind"]) == ("image_missing", False, "refused")
    assert "sandbox pull" in str(error)
    with pytest.raises(TypeError, match="did you mean 'workspace'"):
        Sandbox(workspce=".")
    (node.state / "policy.toml").write_text("[limits]\nmemory = '256m'\n[network]\npublish = []\n")
    with Sandbox(memory="1g") as box, pytest.raises(Error) as raised:
        box.port(80)
    assert raised.value.code == "above_ceiling" and "lowers memory" in caplog.text


def test_each_option_of_run_is_a_keyword(node):
    listed = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", node.agentnode("start --help"), re.MULTILINE))
    for_a_terminal = {"dry-run", "quiet", "events", "verbose", "no-color", "help", "no-record"}
    assert {name.rstrip("_").replace("_", "-") for name in Options.__annotations__} == listed - for_a_terminal | {
        "state-dir",
        "keys",
    }


def test_apply_writes_the_files_as_they_are_now_and_can_skip_sensitive_ones(node):
    with Sandbox(workspace=".") as box:
        box.write_file("mended", "broken")
        assert "broken" in box.diff()
        box.write_file("mended", "whole")
        box.write_file(".envrc", "true")
        box.apply(skip_sensitive=True)
        with pytest.raises(FileNotFoundError):
            box.exec("ls", cwd="nowhere")
    assert (Path("mended").read_text(), [change.path for change in box.changes()]) == ("whole", [".envrc"])


def test_a_limit_that_ended_it_is_named(node):
    with Sandbox(timeout=1) as box:
        assert box.exec(["sleep", "1000"]).limit == "time"
        eventually((node.state / f"receipts/{box.id}.json").exists)
        with pytest.raises(Error, match="its time limit"):
            box.exec("true")
    assert box.receipt["outcome"]["limit"] == "time"


def test_one_that_was_joined_is_left_running(node):
    with Sandbox(id="work") as box:
        with Sandbox.join("work") as joined:
            joined.write_file("a", "joined")
        assert box.read_file("a") == b"joined"


@pytest.mark.parametrize(
    "end", ["os.kill(os.getpid(), 9)", "os._exit(0)", "raise KeyboardInterrupt", "del box; input()"]
)
def test_no_sandbox_outlives_its_process_or_its_last_reference(node, end):
    sleep = long_sleep()
    node.write("a", "")
    program = f"""
import os, time, agentnode_sandbox
box = agentnode_sandbox.Sandbox(workspace=".", id="left")
box.exec("echo kept >b; setsid " + os.environ["SLEEP"] + " &")
if not os.fork():
    while os.path.exists('a'): time.sleep(0.1)
    os._exit(0)
print(flush=True)
input()
{end}
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", program], env={**node.env, "SLEEP": sleep}, **pipes) as process:
        process.stdout.readline()
        eventually(lambda: processes_with(sleep))
        process.stdin.write(b"\n")
        process.stdin.flush()
        eventually((node.state / "receipts/left.json").exists)
        eventually(lambda: not processes_with(sleep) and not node.containers())
        os.remove("a")
    assert "+kept" in node.agentnode("diff left")


def test_a_forked_child_that_exits_leaves_the_sandbox_alone(node):
    program = """
import os, sys, agentnode_sandbox
with agentnode_sandbox.Sandbox() as box:
    if not os.fork():
        box.write_file("a", "from the child")
        sys.exit()
    os.wait()
    print(box.exec("cat a").stdout)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "from the child\n"


def test_a_whole_turn_gives_its_output_receipt_and_changes(node, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    node.write("a", "")
    events = []
    turn = run("cat >b; echo ::error; curl -s a.test; exit 2", input="in", workspace=".", on_event=events.append)
    assert (turn.exit_code, turn.stdout, turn.receipt["egress"]["denied"][0]["host"]) == (2, "::error\n", "a.test")
    assert [event["event"] for event in events] == ["start", "denial", "end"]
    turn.apply()
    assert Path("b").read_text() == "in"
    assert run(["sleep", "100"], timeout=0.2).timed_out


def test_real_claude_code_runs_on_a_key_that_never_enters(node, monkeypatch):
    node.write("a", "")
    node.commit()
    with scripted_provider("--run", "env >seen") as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        turn = run(agent="claude", prompt="- look around", keys={"anthropic": PROVIDER_KEY}, budget=5, check=True)
    assert "MOCK_DONE" in turn.stdout and turn.receipt["model"]["calls"] >= 2
    assert "ANTHROPIC_API_KEY" in turn.diff() and PROVIDER_KEY not in turn.diff()


@pytest.mark.parametrize("allowed", [True, False])
def test_a_question_is_put_to_the_callback(node, allowed):
    with scripted_provider() as url:
        host = url.replace("http://127.0.0.1", "localhost")
        turn = run(f"curl -s {host}/v1/models", ask=host, on_question=lambda _: allowed)
    assert (turn.exit_code == 0) is allowed


async def test_async_calls_run_side_by_side_and_a_cancelled_one_is_killed(node):
    async with AsyncSandbox() as box:
        # Each ends only once all have begun.
        meet = "touch /tmp/at$N; until [ $(ls /tmp/at* | wc -l) = 30 ]; do sleep 0.05; done; echo $N"
        all_done = await asyncio.gather(*(box.exec(meet, env={"N": str(n)}, timeout=60) for n in range(30)))
        assert [int(done.stdout) for done in all_done] == list(range(30))

        sleep, begun = long_sleep(), asyncio.Event()

        async def note(_):
            begun.set()

        task = asyncio.create_task(box.exec(f"{sleep} & exec yes", on_stdout=note, max_output=10))
        await begun.wait()
        eventually(lambda: processes_with(sleep))
        task.cancel()
        await asyncio.wait([task])
        eventually(lambda: not processes_with(sleep))

        await box.write_file("a", b"x" * (5 << 20))
        assert len(await box.read_file("a")) == 5 << 20
        async with await box.spawn(["cat"]) as process:
            await process.write("hi")
            process.close_stdin()
            assert [piece.text async for piece in process] == ["hi"]
    assert box.receipt["outcome"]["kind"] == "exited"
    assert (await run_async("echo hi")).stdout == "hi\n"


def test_the_async_api_has_all_that_the_sync_one_has():
    public = [{name for name in dir(kind) if not name.startswith("_")} for kind in (Sandbox, AsyncSandbox)]
    assert public[0] == public[1]


def test_no_descriptor_is_left_open(node):
    def use():
        with Sandbox() as box:
            box.exec("true")
            box.spawn(["sleep", "100"])
            box.write_file("a", "")
        run("true")
        return box, len(os.listdir("/proc/self/fd"))

    assert use()[1] == use()[1]


def test_our_binary_is_found_though_another_package_has_its_command(node):
    sdk = CHECKOUT / "target/python-sdk/bin"
    program = "import agentnode_sandbox; print(agentnode_sandbox.run('echo ours').stdout)"
    variables = {**node.env, "PATH": f"{sdk}:{node.env['PATH']}"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip() == "ours"
    assert json.loads(subprocess.check_output([sys.executable, "-m", "agentnode_sandbox", "ps", "--json"])) is not None
    (node.root / "linked").symlink_to(AGENTNODE)
    assert node.host("../linked --version").startswith("agentnode ")


def test_the_readmes_example_runs(node):
    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "python/README.md").read_text(), re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", example], text=True)
    assert "42" in printed and "+print(6 * 7)" in printed
