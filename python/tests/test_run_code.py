import base64

import pytest
from conftest import serving
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox


@pytest.fixture(scope="module")
def box(shared_node):
    with serving(shared_node), Sandbox.create(envs={"OF_BOX": "1"}) as box:
        yield box


def test_code_keeps_its_variables_and_gives_its_last_value(box):
    first = box.run_code("import os, sys\nx = 6\nprint('hi')\nprint('oh', file=sys.stderr)")
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["hi\n"], ["oh\n"], [])
    second = box.run_code("x * 7")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
    assert box.run_code("os.environ['OF_BOX'] + os.environ['OWN']", envs={"OWN": "2"}).text == "12"
    assert box.run_code("'OWN' in os.environ").text == "False"
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, 'awaited')").text == "awaited"
    assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    assert "".join(box.run_code("!echo shell\nprint('\\u2028', end='')").logs.stdout) == "shell\n\u2028"
    pool = "import multiprocessing\ndef double(n): return 2 * n\nwith multiprocessing.Pool(2) as p: got = p.map(double, [1, 2])\ngot"
    assert box.run_code(pool).text == "[2, 4]"


def test_only_a_line_that_is_no_python_is_a_command(box):
    ran = box.run_code(
        '%matplotlib inline\ntext = """\n![logo](a.png)\n"""\n!echo "it\'s"\nother = (1\n  != 2)\ntext, other'
    )
    assert (ran.text, ran.logs.stdout) == ("('\\n![logo](a.png)\\n', True)", ["it's\n"])
    assert box.run_code("%cd /tmp").error.value == "the magic %cd is not supported"


def test_what_is_installed_after_the_kernel_has_started_can_be_imported(box):
    box.run_code("1")
    box.commands.run('cd "$(mktemp -d)"; to=$(python3 -m site --user-site); mkdir -p "$to"; echo x=7 >"$to/late.py"')
    assert box.run_code("import late\nlate.x").text == "7"


def test_results_have_their_other_formats(box):
    code = """
class Picture:
    _repr_png_ = lambda self: b"PNG"
    _repr_html_ = lambda self: "<img>"
display(Picture())
Picture"""
    shown, last = box.run_code(code).results
    assert (base64.b64decode(shown.png), shown.html, shown.is_main_result) == (b"PNG", "<img>", False)
    assert (last.formats(), last.is_main_result) == (["text"], True)


def test_an_error_names_the_line_and_loses_nothing(box):
    error = box.run_code("kept = 1\n1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback and "evaluate" not in error.traceback
    assert [box.run_code(code).error.name for code in ("def", "exit(1)", "input()")][:2] == [
        "SyntaxError",
        "SystemExit",
    ]
    for _ in range(2):
        with pytest.raises(TimeoutException):
            box.run_code("while True: pass", timeout=0.5)
    assert box.run_code("kept").text == "1"
    assert box.run_code("import os; os._exit(1)").error.name == "DeadKernelError"
    assert box.run_code("kept").error.name == "NameError"


def test_contexts_are_apart_and_bash_is_one(box):
    context = box.create_code_context(cwd="/tmp")
    box.run_code("mine = 'usual'")
    assert box.run_code("import os; mine = os.getcwd(); mine", context=context).text == "/tmp"
    assert box.run_code("mine").text == "usual"
    box.restart_code_context(context)
    assert box.run_code("mine", context=context).error.name == "NameError"
    box.remove_code_context(context)
    assert [one.language for one in box.list_code_contexts()] == ["python"]

    box.run_code("cd /tmp; word=kept", language="bash")
    assert box.run_code("echo $word $PWD $OWN", language="bash", envs={"OWN": "a b"}).logs.stdout == ["kept /tmp a b\n"]
    assert box.run_code("exit 3", language="bash").error
    assert box.run_code("echo again", language="bash").logs.stdout == ["again\n"]
    with pytest.raises(SandboxException, match="not supported"):
        box.run_code("1", language="r")


async def test_async_code_streams_its_output(box):
    other = await AsyncSandbox.create()
    seen = []

    async def note(message):
        seen.append(message.line)
        await other.files.write("go", "")

    code = "import os\nprint('waiting')\nwhile not os.path.exists('go'): pass\n'went'"
    assert ((await other.run_code(code, on_stdout=note, timeout=60)).text, seen) == ("went", ["waiting\n"])
    await other.kill()
