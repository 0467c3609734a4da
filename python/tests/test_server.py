"""Who may ask what of `sandbox serve`, and how it ends."""

import gzip
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess

import httpx
import pytest
from conftest import (
    AGENTNODE,
    CHECKOUT,
    PROVIDER_KEY,
    SERVE_KEY,
    TARGET,
    eventually,
    long_sleep,
    processes_with,
    scripted_provider,
    serving,
)
from e2b import Sandbox, SandboxException
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

WITH_KEY = {"X-API-Key": SERVE_KEY}
ECHO = """
import base64, hashlib, http.server
class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        key, body = self.headers["Sec-WebSocket-Key"], str(self.headers).encode()
        self.send_response(101 if key else 200)
        if key:
            accept = hashlib.sha1((key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()).digest()
            for name, value in [("Upgrade", "websocket"), ("Connection", "Upgrade"), ("Sec-WebSocket-Accept", base64.b64encode(accept).decode())]:
                self.send_header(name, value)
            self.end_headers()
            frame = self.rfile.read(8)
            self.wfile.write(b"\\x81\\x02" + bytes(byte ^ mask for byte, mask in zip(frame[6:], frame[2:])).upper())
        else:
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)
        self.close_connection = True
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""


def create(server, **order):
    return httpx.post(f"{server.url}/v2/sandboxes", json=order, headers=WITH_KEY, timeout=60)


def with_echo_server(**options):
    box = Sandbox.create(**options)
    box.files.write("echo.py", ECHO)
    box.commands.run("python3 echo.py", background=True)
    box.commands.run("until curl -s localhost:8000; do sleep 0.05; done")
    return box


def test_it_starts_only_with_a_key_and_on_loopback_unless_told(node):
    for key, options, words in [
        ("", [], "AGENTNODE_SERVE_KEY"),
        ("short", [], "AGENTNODE_SERVE_KEY"),
        (SERVE_KEY, ["--listen", "0.0.0.0:0"], "--plain-http"),
        (SERVE_KEY, ["--template", "coding"], "no saved policy"),
    ]:
        variables = {**node.env, "AGENTNODE_SERVE_KEY": key}
        command = [AGENTNODE, "sandbox", "serve", *options]
        refused = subprocess.run(command, env=variables, capture_output=True, text=True, check=False, timeout=60)
        assert (refused.returncode, refused.stdout) == (2, "") and words in refused.stderr


def test_the_key_the_host_and_the_origin_are_checked(node):
    with serving(node, "--allow-host", "boxes.test") as server:
        for headers, status in [
            (WITH_KEY, 200),
            ({**WITH_KEY, "Host": "boxes.test"}, 200),
            ({}, 401),
            ({"X-API-Key": SERVE_KEY[:-1]}, 401),
            ({**WITH_KEY, "Host": "rebound.test"}, 403),
            ({**WITH_KEY, "Origin": "http://page.test"}, 403),
        ]:
            for path in ("/v2/sandboxes", "/metrics"):
                assert httpx.get(server.url + path, headers=headers).status_code == status
        assert httpx.get(f"{server.url}/healthz").status_code == 200


def test_one_sandboxs_token_reaches_no_other(node):
    with serving(node) as server:
        own, other = create(server).json(), create(server).json()
        token = {"X-Access-Token": own["envdAccessToken"]}
        for box in (own, other):
            Sandbox.connect(box["sandboxID"]).files.write("whose", box["sandboxID"])

        def read(**headers):
            return httpx.get(f"{server.url}/files?path=whose", headers=headers)

        assert read(**token).text == read(**token, **{"E2b-Sandbox-Id": own["sandboxID"]}).text == own["sandboxID"]
        for naming in ({"E2b-Sandbox-Id": other["sandboxID"]}, {"Host": f"49983-{other['sandboxID']}.localhost"}):
            for secret in (token, WITH_KEY, {"E2B-Traffic-Access-Token": other["trafficAccessToken"]}, {}):
                assert read(**naming, **secret).status_code == 401
            for path in ("/process.Process/List", "/execute", "/contexts"):
                both = {**token, "E2B-Traffic-Access-Token": own["trafficAccessToken"]}
                assert httpx.post(server.url + path, json={}, headers={**naming, **both}).status_code == 401
        for secret in (token, {"X-API-Key": own["envdAccessToken"]}):
            assert httpx.delete(f"{server.url}/sandboxes/{other['sandboxID']}", headers=secret).status_code == 401
        seen = Sandbox.connect(own["sandboxID"]).commands.run("env; cat /proc/*/environ || true").stdout
        assert "PATH=" in seen and SERVE_KEY not in seen and own["envdAccessToken"] not in seen


def test_a_signed_url_is_for_one_file_one_way_and_one_while(node):
    with serving(node):
        box = Sandbox.create()
        assert httpx.post(box.upload_url("a"), files={"file": ("other", b"sent")}).json()[0]["name"] == "a"
        url = box.download_url("a", use_signature_expiration=600)
        assert httpx.get(url).text == "sent"
        assert httpx.get(url.replace("path=a", "path=b")).status_code == 401
        assert httpx.post(url, content=b"changed").status_code == 401
        assert httpx.get(box.download_url("a", use_signature_expiration=-5)).status_code == 401


def test_a_client_can_only_narrow_a_template(node):
    node.write("private", "")
    node.write("open.toml", "[workspace]\ndir = '.'")
    with scripted_provider() as first, scripted_provider() as second:
        one, two = [url.replace("http://127.0.0.1", "localhost") for url in (first, second)]
        template = f"[limits]\nmemory = '512m'\ntimeout = '1h'\n[network]\nallow = ['{one}', '{two}']"
        (node.state / "policies/web.toml").write_text(template)
        with serving(node, env={"OPENAI_API_KEY": PROVIDER_KEY}) as server:

            def reached(*template, **options):
                with Sandbox.create(*template, **options) as box:
                    return [host for host in (one, two) if box.commands.run(f"curl -s {host} || true").stdout]

            assert reached("web") == reached("web", allow_internet_access=True) == [one, two]
            assert reached("web", network={"allow_out": [two], "deny_out": ["0.0.0.0/0"]}) == [two]
            assert reached("web", network={"deny_out": [two]}) == [one]
            assert reached("web", allow_internet_access=False) == reached(allow_internet_access=True) == []
            assert Sandbox.create("web", memory_mb=256).get_info().memory_mb == 256
            for order, status in [
                ({"templateID": "coding"}, 404),
                ({"templateID": "./open.toml"}, 404),
                ({"templateID": "../policy"}, 404),
                ({"templateID": "web", "memoryMB": 1024}, 403),
                ({"templateID": "web", "timeout": 7200}, 400),
                ({"network": {"allowOut": [one]}}, 403),
                ({"envVars": {"COPY": PROVIDER_KEY}}, 400),
                ({"autoPause": True}, 501),
                ({"network": {"denyOut": ["10.0.0.0/8"]}}, 501),
            ]:
                assert create(server, **order).status_code == status, order
        with serving(node, "--template", "web") as server:
            assert (create(server).status_code, create(server, templateID="web").status_code) == (404, 201)


def test_ports_take_websockets_and_keep_our_secrets_out(node):
    (node.state / "policies/closed.toml").write_text("[network]\npublish = [9000]")
    with serving(node) as server:
        box = with_echo_server()
        host = {"Host": box.get_host(8000)}
        echoed = httpx.get(server.url, headers={**host, **WITH_KEY, "Authorization": "Bearer the-apps"}).text
        assert "the-apps" in echoed and SERVE_KEY not in echoed
        for origin, status in [(f"http://{box.get_host(3000)}", 200), ("http://page.test", 403)]:
            assert httpx.get(server.url, headers={**host, "Origin": origin}).status_code == status
        address = httpx.URL(server.url)
        with connect(f"ws://{host['Host']}", sock=socket.create_connection((address.host, address.port))) as channel:
            channel.send("hi")
            assert channel.recv(30) == "HI"

        private = with_echo_server(network={"allow_public_traffic": False})
        for token, status in [(private.traffic_access_token, 200), (box.traffic_access_token, 403), ("", 403)]:
            headers = {"Host": private.get_host(8000), "E2B-Traffic-Access-Token": token}
            assert httpx.get(server.url, headers=headers).status_code == status
        closed = with_echo_server(template="closed")
        assert httpx.get(server.url, headers={"Host": closed.get_host(8000)}).status_code == 403


def test_sandboxes_bodies_and_rates_are_bounded(node):
    (node.state / "policies/base.toml").write_text("[limits]\ndisk = '8m'")
    with serving(node, "--max-sandboxes", "1") as server:
        box = Sandbox.create()
        with pytest.raises(SandboxException, match="max-sandboxes"):
            Sandbox.create()
        box.files.write("fits", b"x" * (1 << 20), gzip=True)
        box.commands.run("cat >piped", background=True, stdin=True)
        [piping] = box.commands.list()
        box.commands.stream_input(piping.pid, ["a", b"b"])
        box.commands.close_stdin(piping.pid)
        eventually(lambda: not box.commands.list())
        assert box.files.read("piped") == "ab"
        url = box.upload_url("/dev/null")
        assert httpx.post(url, content=bytes(9 << 20)).status_code == 413
        bomb = gzip.compress(bytes(100 << 20))
        assert httpx.post(url, content=bomb, headers={"Content-Encoding": "gzip"}).status_code == 413
        endless_head = {
            "content": b"--b\r\n" + b"a" * (4 << 20),
            "headers": {"Content-Type": "multipart/form-data; boundary=b"},
        }
        assert httpx.post(url, **endless_head).status_code == 400
        assert create(server, metadata={"a": "a" * (17 << 20)}).status_code == 413
        box.kill()
        assert create(server).status_code == 201
    with serving(node, "--max-rate", "1") as server, httpx.Client(headers=WITH_KEY) as client:
        statuses = [client.get(f"{server.url}/v2/sandboxes").status_code for _ in range(30)]
        assert statuses[0] == 200 and 429 in statuses


def test_metrics_count_what_happened(node):
    with serving(node) as server:
        Sandbox.create().commands.run("true")
        Sandbox.create().kill()
        text = httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {SERVE_KEY}"}).text
    samples = {one.name: one.value for family in text_string_to_metric_families(text) for one in family.samples}
    names = ("sandboxes", "commands_total", "sandboxes_ended_total", "sandbox_start_seconds_count")
    assert [samples[f"agentnode_{name}"] for name in names] == [1, 1, 1, 2]


def test_on_sigterm_it_lets_sandboxes_finish_and_starts_none(node):
    with serving(node, "--drain", "10m") as server:
        box = Sandbox.create()
        server.send_signal(signal.SIGTERM)
        eventually(lambda: httpx.get(f"{server.url}/healthz").status_code == 503)
        assert create(server).status_code == 503
        assert box.commands.run("echo still").stdout == "still\n"
        assert box.kill()
        assert server.wait(60) == 0
    with serving(node, "--drain", "1s") as server:
        box = Sandbox.create()
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
    assert node.receipt(box.sandbox_id)["outcome"]["kind"] == "exited" and node.containers() == []


@pytest.mark.parametrize("engine", ["native", "docker"])
def test_a_killed_server_leaves_no_sandbox(node, engine):
    if not (node.state / "native").exists():
        engine = "docker"
    sleep = long_sleep()
    with serving(node, "--engine", engine) as server:
        for _ in range(3):
            Sandbox.create().commands.run(f"echo >/home/user/a; trap '' TERM HUP; setsid {sleep} &")
        eventually(lambda: len(processes_with(sleep)) == 3)
        assert len(node.containers()) == 3
        server.kill()
        eventually(lambda: not processes_with(sleep) and not processes_with(f"{node.state}/native"))
    # The next command deletes their files, and files their receipts.
    assert json.loads(node.agentnode("ps --json")) == []
    eventually(lambda: not node.containers())
    codes = [node.receipt(path.stem)["outcome"]["code"] for path in node.state.glob("receipts/*")]
    # One more is that of the trial at its start.
    assert sorted(codes, key=bool) == [None, *["runner_died"] * 3]


def test_it_speaks_tls(node):
    node.host(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        " -subj /CN=server -addext subjectAltName=IP:127.0.0.1 2>/dev/null"
    )
    with serving(node, "--tls-cert", "cert.pem", "--tls-key", "key.pem") as server:
        trusting = ssl.create_default_context(cafile="cert.pem")
        assert server.url.startswith("https://")
        assert httpx.post(f"{server.url}/sandboxes", headers=WITH_KEY, verify=trusting, timeout=60).status_code == 201


def test_it_is_a_service_of_the_local_stack(node, monkeypatch):
    for name, value in {"AGENTNODE": f"{AGENTNODE}-sandbox", "AGENTNODE_SERVE_KEY": SERVE_KEY}.items():
        node.env[name] = value
    node.env["AGENTNODE_CONFIG"] = str(node.root / "of-the-service")
    os.mkdir(node.env["AGENTNODE_CONFIG"])
    shutil.copy(TARGET / "state/images.json", node.env["AGENTNODE_CONFIG"])
    compose = f"{CHECKOUT}/scripts/compose.sh -p agentnode-test-{os.getpid()}"
    try:
        node.host(f"{compose} up -d server")
        url = f"http://{node.host(f'{compose} port server 49980').strip()}"
        eventually(lambda: node.host(f"curl -s {url}/healthz || true"))
        for name, value in {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": SERVE_KEY}.items():
            monkeypatch.setenv(name, value)
        with Sandbox.create() as box:
            assert box.commands.run("id -u; ls /var/run/docker.sock 2>/dev/null || true").stdout == "1000\n"
    finally:
        node.host(f"{compose} down --volumes")


def test_a_server_that_can_start_no_sandbox_does_not_start(node):
    (node.state / "images.json").unlink()
    command = [AGENTNODE, "sandbox", "serve", "--listen=0"]
    env = node.env | {"AGENTNODE_SERVE_KEY": SERVE_KEY}
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert (ran.returncode, ran.stdout) == (1, "") and "image" in ran.stderr
