import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anthropic
import openai
import pytest
from agentnode_sandbox import AgentNodeRuntime, run_tool, run_tool_async
from conftest import PROVIDER_KEY, TARGET, scripted_provider
from google import genai

TOY = """
import os, time
def run(file_path=None, output_path=None, wait=0, **more):
    time.sleep(wait)
    if more.get("fail"):
        raise ValueError("as asked")
    text = open(file_path).read() if file_path else ""
    if output_path:
        open(output_path, "w").write(text.upper())
    return {"text": text, "written": output_path, "more": more, "user": os.getuid()}
"""


@pytest.fixture(scope="module")
def project(shared_node):
    shared_node.install("toy", TOY)
    shared_node.install("risky", TOY, "permissions: {network: {level: unrestricted}}")
    shared_node.install(
        "secretive",
        "import os\nrun = lambda: os.environ['TOKEN']",
        "permissions: {network: {level: restricted, allowed_domains: [a.test]}}\nenv_requirements: [{name: TOKEN}]",
    )
    shared_node.write("docs/report.txt", "quarterly")
    shared_node.write("plain.txt", "plain")
    return shared_node


def test_a_result_has_the_sdks_fields(project):
    done = run_tool("toy", mode="auto", big=10**30, text="é\x1b")
    assert (done.success, done.mode_used, done.policy["action"]) == (True, "sandbox", "allow")
    assert done.result == {"text": "", "written": None, "more": {"big": 10**30, "text": "é\x1b"}, "user": 1000}
    assert project.receipt(done.run_id)["outcome"]["kind"] == "exited"
    program = """
import dataclasses, inspect, json, agentnode_sdk as sdk, agentnode_sdk.guard as guard
runtime = sdk.AgentNodeRuntime(client=object())
print(json.dumps([
    [field.name for field in dataclasses.fields(sdk.RunToolResult)],
    [field.name for field in dataclasses.fields(guard.GuardDecision)],
    list(inspect.signature(sdk.run_tool).parameters),
    list(inspect.signature(runtime.run).parameters),
    {tool["name"]: [list(tool["input_schema"]["properties"]), tool["input_schema"]["required"]] for tool in runtime.as_generic_tools()},
]))"""
    ours = program.replace("agentnode_sdk as sdk, agentnode_sdk.guard", "agentnode_sandbox as sdk, agentnode_sandbox")
    pythons = [(TARGET / "python-sdk/bin/python", program), (TARGET / "python/bin/python", ours)]
    theirs, ours = [json.loads(subprocess.check_output([python, "-c", code])) for python, code in pythons]
    assert ours == theirs


def test_failures_are_returned_and_bad_calls_are_raised(project):
    for done, code in [
        (run_tool("absent"), "not_installed"),
        (run_tool("toy", fail=True), "tool_failed"),
        (run_tool("toy", wait=60, timeout=0.5), "timed_out"),
        (run_tool("toy", thing=object()), "usage"),
        (run_tool("toy", lockfile_path="absent.lock"), "not_installed"),
        (run_tool("toy", mode="subprocess"), "package_denied"),
    ]:
        assert (done.success, done.error_code, done.timed_out) == (False, code, code == "timed_out"), done
    with pytest.raises(ValueError, match="mode"):
        run_tool("toy", mode="fast")
    with pytest.raises(TypeError, match="entry"):
        run_tool("toy", entry=1)


def test_the_files_that_are_named_go_in_and_come_out(project):
    assert run_tool("toy", file_path="plain.txt").result["text"] == "plain"
    done = run_tool("toy", file_path=str(Path("docs/report.txt").absolute()), output_path="docs/loud.txt")
    assert (done.result["written"], Path("docs/loud.txt").read_text()) == ("docs/loud.txt", "QUARTERLY")


def test_a_string_names_only_a_plain_file_here_and_a_path_object_any(project, caplog):
    outside = project.root / "outside.txt"
    for path in (outside, Path(".env"), Path("server.key")):
        path.write_text("private")
    Path("link.txt").symlink_to(outside)
    for name in (str(outside), "link.txt", ".env", "server.key"):
        assert "No such file" in run_tool("toy", file_path=name).error
        assert run_tool("toy", file_path=Path(name)).result["text"] == "private"
    assert "pathlib.Path" in caplog.text
    escaped = project.root / "escaped.txt"
    for name in ("CLAUDE.md", ".bashrc", str(escaped)):
        run_tool("toy", file_path="plain.txt", output_path=name)
        assert not Path(name).exists()
    assert run_tool("toy", file_path="plain.txt", output_path=escaped).success
    assert escaped.read_text() == "PLAIN"


async def test_the_confirmation_callback_answers_the_guard(project, monkeypatch):
    unasked = run_tool("risky")
    assert (unasked.mode_used, unasked.error_code) == ("policy_prompt", "needs_confirmation")
    asked = []
    assert run_tool("risky", confirmation_callback=lambda *question: asked.append(question) or True).success
    [(slug, _, decision, entry)] = asked
    assert (slug, decision.action, entry["version"]) == ("risky", "prompt", "1.0.0")
    assert run_tool("risky", confirmation_callback=lambda *_: False).mode_used == "policy_denied"

    async def no(*_):
        return False

    assert (await run_tool_async("risky", confirmation_callback=no)).mode_used == "policy_denied"
    monkeypatch.setenv("AGENTNODE_NON_INTERACTIVE", "1")
    assert not run_tool("risky", confirmation_callback=lambda *_: True).success


def test_secrets_need_their_own_callback_whose_yes_can_be_remembered(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "real-canary")
    confirmed = {"confirmation_callback": lambda *_: True}
    assert run_tool("secretive", **confirmed).error_code == "needs_confirmation"
    assert not run_tool("secretive", **confirmed, mcp_consent_callback=lambda _: (False, "90d")).success
    done = run_tool("secretive", **confirmed, mcp_consent_callback=lambda who: (who.env_key_names == ["TOKEN"], "7d"))
    assert done.result.startswith("agentnode-placeholder")
    assert run_tool("secretive", **confirmed).success


def test_a_model_cant_choose_the_mode_or_name_our_files(project):
    runtime = AgentNodeRuntime()
    listed = runtime.handle("agentnode_capabilities")["result"]["packages"]
    assert {package["slug"] for package in listed} == {"toy", "risky", "secretive"}
    call = {"slug": "toy", "arguments": {"mode": "direct"}}
    assert runtime.handle("agentnode_run", call)["result"]["output"]["more"] == {"mode": "direct"}
    reading = {"slug": "toy", "file_path": "plain.txt"}
    assert runtime.handle("agentnode_run", reading)["error"]["code"] == "run_failed"
    assert AgentNodeRuntime(share_files=True).handle("agentnode_run", reading)["result"]["output"]["text"] == "plain"
    for name, arguments, code in [
        ("agentnode_run", {"slug": "risky"}, "policy_prompt"),
        ("agentnode_run", {"slug": "absent"}, "not_installed"),
        ("agentnode_run", {"slug": 7}, "missing_parameter"),
        ("agentnode_run", "{not json", "invalid_arguments"),
        ("agentnode_install", {"slug": "absent"}, "runtime_install_disabled"),
        ("rm", {}, "unknown_tool"),
    ]:
        assert runtime.handle(name, arguments)["error"]["code"] == code
    strict = AgentNodeRuntime(minimum_trust_level="curated")
    assert strict.handle("agentnode_run", call)["error"]["code"] == "policy_denied"
    assert strict.handle("agentnode_install", call)["error"]["code"] == "trust_blocked"


def test_a_search_asks_the_registry(project, monkeypatch):
    class Registry(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200 if (self.path, self.headers["x-api-key"]) == ("/v1/search", "k") else 404)
            self.end_headers()
            self.wfile.write(
                json.dumps({"total": 1, "hits": [{"slug": asked["q"][:3], "latest_version": "2"}]}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AGENTNODE_API_URL", f"http://127.0.0.1:{server.server_port}")
        runtime = AgentNodeRuntime(api_key="k")
        assert runtime.handle("agentnode_search", {"query": "pdf text"})["result"]["results"][0]["version"] == "2"
        assert runtime.handle("agentnode_acquire", {"capability": "toys"})["result"]["selected"]["slug"] == "toy"
        assert not runtime.handle("agentnode_acquire", {"capability": "pdf"})["success"]
        server.shutdown()


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_each_providers_own_client_runs_the_loop(project, provider, tmp_path):
    log = tmp_path / "requests"
    call = json.dumps({"slug": "toy", "arguments": {"word": "otter"}})
    with scripted_provider("--tool", "agentnode_run", "--run", call, "--log", log) as url:
        connect, text_of = {
            "openai": (lambda key: openai.OpenAI(api_key=key, base_url=f"{url}/v1"), lambda it: it.content),
            "anthropic": (lambda key: anthropic.Anthropic(api_key=key, base_url=url), lambda it: it.content[0].text),
            "gemini": (lambda key: genai.Client(api_key=key, http_options={"base_url": url}), lambda it: it.text),
        }[provider]
        asked = {"provider": provider, "model": "m", "messages": [{"role": "user", "content": "go"}]}
        assert "MOCK_DONE" in text_of(AgentNodeRuntime().run(client=connect(PROVIDER_KEY), **asked))
        assert "present_to_user" in log.read_text().splitlines()[-1]
        assert AgentNodeRuntime().run(client=connect("wrong"), **asked)["error"]["code"] == "authentication_error"
