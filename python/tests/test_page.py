"""The page of `show --html`, in a real browser."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from conftest import AGENTNODE, PROVIDER_KEY, scripted_provider
from playwright.sync_api import sync_playwright

# Port 9 of this machine has no server, and the test stops every request before it is sent.
HOSTILE = (
    "</pre></code></summary></details></title></style></svg>\"'><script>document.title='ran'</script>"
    "<img src=//localhost:9/i onerror=alert(1)><link rel=stylesheet href=//localhost:9/s>"
    "<meta http-equiv=refresh content='0;//localhost:9/r'>&lt;\x1b[2J\u202e"
)
SHOWN = HOSTILE.replace("\x1b", "\\u{1b}").replace("\u202e", "\\u{202e}")
AS_NAME = "<img src=x onerror=alert(1)>"
AGENT = """
import json, os, socket, sys, urllib.request
hostile, name = json.loads(os.environ["WORDS"])
def ask(*messages):
    body = {"model": "model " + name, "messages": messages,
            "tools": [{"type": "function", "function": {"name": "tool " + name}}]}
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
question = {"role": "user", "content": "question " + hostile}
call = ask(question)
open("file " + name, "w").write("content " + hostile)
try:
    socket.getaddrinfo("denied.test", 443)
except OSError:
    pass
ask(question, call, {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "output " + hostile})
"""


@pytest.fixture(scope="module")
def page_file(shared_node):
    node = shared_node
    node.write(f"dir {AS_NAME}/a", "")
    command = json.dumps(["python3", "-c", AGENT])
    node.write("../state/agents/own.toml", f"version = 1\nimage = 'base'\nprovider = 'openai'\ncommand = {command}\n")
    arguments = json.dumps({"command": "command " + HOSTILE, "key " + AS_NAME: "argument " + HOSTILE})
    with scripted_provider("--tool", "tool " + AS_NAME, "--run", arguments, "--say", "answer " + HOSTILE) as url:
        options = [
            "--agent=own",
            "--id=t",
            f"--workspace=dir {AS_NAME}",
            "--env=WORDS=" + json.dumps([HOSTILE, AS_NAME]),
        ]
        env = node.env | {"OPENAI_API_KEY": PROVIDER_KEY, "OPENAI_BASE_URL": url + "/v1"}
        subprocess.run([AGENTNODE, "run", *options, "prompt " + HOSTILE], env=env, check=True)
    node.agentnode(f"show t --html {shlex.quote(str(node.root / 'page.html'))}")
    return node.root / "page.html"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))


def opened(browser, file, **options):
    """Also gives all that the page asked for, and each dialog and complaint."""
    page = browser.new_page(**options)
    stirred = []

    def stop(route):
        if route.request.url == file.as_uri():
            return route.continue_()
        stirred.append(route.request.url)
        return route.abort()

    page.route("**", stop)
    page.on("dialog", lambda dialog: (stirred.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: stirred.append(message.text))
    page.goto(file.as_uri(), wait_until="networkidle")
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    return page, stirred


@pytest.mark.parametrize("bypass_csp", [False, True])
def test_hostile_text_in_each_field_stays_text_and_nothing_is_fetched(browser, page_file, bypass_csp):
    page, stirred = opened(browser, page_file, bypass_csp=bypass_csp)
    text = page.inner_text("body")
    for field in ["prompt", "question", "command", "argument", "output", "content", "answer"]:
        assert f"{field} {SHOWN}" in text, field
    for field in ["dir", "model", "tool", "key", "file"]:
        assert f"{field} {AS_NAME}" in text, field
    assert "denied denied.test" in text
    assert (stirred, page.title()) == ([], "Turn t")
    assert page.locator("script, img, iframe, body link, body meta, [src], a:not([href^='#'])").count() == 0


def test_the_same_text_as_markup_is_noticed(browser, page_file):
    raw = page_file.with_name("raw.html")
    raw.write_text("<img src=http://localhost:9/i><script>document.title='ran'</script>")
    page, stirred = opened(browser, raw)
    assert "http://localhost:9/i" in stirred and page.title() == "ran"


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 360)])
def test_it_follows_the_colour_scheme_and_fits_the_screen(browser, page_file, scheme, width):
    page, _ = opened(browser, page_file, color_scheme=scheme, viewport={"width": width, "height": 800})
    colours = page.evaluate("['color', 'backgroundColor'].map(key => getComputedStyle(document.body)[key])")
    text, background = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
    assert (background - text) * (1 if scheme == "light" else -1) > 500
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("svg circle").count() == page.locator("li[id^=step-]").count() == 2
