"""Runs pieces of code in a sandbox, one after another, and keeps their variables.

Each line of stdin is a piece. Stdout has the lines that E2B's SDK reads, and then `done`. It uses only what
Python 3.8 has.
"""

from __future__ import annotations

import ast
import asyncio
import base64
import codecs
import contextlib
import importlib
import inspect
import io
import json
import linecache
import os
import re
import select
import shlex
import signal
import site
import subprocess
import sys
import threading
import time
import traceback
import types
from collections.abc import Iterator
from typing import Any

FORMATS = ("html", "markdown", "svg", "png", "jpeg", "latex", "json", "javascript")
BACKEND = "agentnode_figures"
# The server's bound on a line, less room for the rest of it.
MAX_RESULT = 31 << 20
MAX_CELLS_OF_DATA = 500_000
NOTEBOOK_LINE = re.compile(r"([ \t]*)([!%])(.+)")


class Output:
    """Takes over stdout and stderr, those of child processes too."""

    def __init__(self) -> None:
        self.to_server = os.fdopen(os.dup(1), "w")
        self.lock = threading.RLock()
        self.is_wanted = False
        self.pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for number, name in ((1, "stdout"), (2, "stderr")):
            reader, writer = os.pipe()
            os.dup2(writer, number)
            os.close(writer)
            os.set_blocking(reader, False)
            self.pipes[reader] = (name, codecs.getincrementaldecoder("utf-8")("replace"))
            setattr(sys, name, open(number, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115
        threading.Thread(target=self.follow, daemon=True).start()

    def follow(self) -> None:
        while True:
            select.select(list(self.pipes), [], [])
            self.pass_on()

    def pass_on(self) -> None:
        with self.lock:
            for reader, (name, decoder) in list(self.pipes.items()):
                with contextlib.suppress(BlockingIOError):
                    data = os.read(reader, 1 << 20)
                    if not data:
                        del self.pipes[reader]
                    if text := decoder.decode(data):
                        self.write(json.dumps({"type": name, "text": text, "timestamp": time.time_ns()}))

    def write(self, line: str) -> None:
        with self.lock:
            if self.is_wanted:
                print(line, file=self.to_server, flush=True)

    def catch_up(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.pass_on()

    def send(self, kind: str, **fields: object) -> None:
        self.catch_up()
        line = json.dumps({"type": kind, **fields}, default=str)
        if len(line) > MAX_RESULT:
            text = "This was left out, as it is larger than 31 MiB. Write it to a file.\n"
            line = json.dumps({"type": "stderr", "text": text, "timestamp": time.time_ns()})
        self.write(line)

    def finish(self) -> None:
        self.catch_up()
        with self.lock:
            self.write("done")
            self.is_wanted = False


def formats_of(value: Any) -> dict[str, object]:
    formats: dict[str, object] = {"text": value if isinstance(value, str) else repr(value)}
    for name in FORMATS:
        # A class has its instances' methods, and a broken one must not lose the result.
        with contextlib.suppress(Exception):
            shown = getattr(value, f"_repr_{name}_")()
            shown = shown[0] if isinstance(shown, tuple) else shown
            if isinstance(shown, bytes):
                formats[name] = base64.b64encode(shown).decode()
            elif isinstance(shown, (str, dict, list)):
                formats[name] = shown
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, (dict, list)):
            formats["json"] = json.loads(json.dumps(value, allow_nan=False))
        elif type(value).__name__ == "DataFrame" and type(value).__module__.startswith("pandas"):
            if value.size <= MAX_CELLS_OF_DATA:
                columns = {str(name): cells for name, cells in value.to_dict(orient="list").items()}
                formats["data"] = json.loads(json.dumps(columns, default=str))
        elif type(value).__name__ == "Figure" and type(value).__module__.startswith("matplotlib"):
            picture = io.BytesIO()
            value.savefig(picture, format="png", bbox_inches="tight")
            formats["png"] = base64.b64encode(picture.getvalue()).decode()
    return formats


class Python:
    def __init__(self, output: Output) -> None:
        self.output = output
        self.loop = asyncio.new_event_loop()
        # pickle and multiprocessing look for the code's functions in `__main__`.
        self.kernel = sys.modules["__main__"]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.variables = vars(main)
        self.variables.update(display=self.display, _shell=self.shell)
        sys.meta_path.insert(0, self)
        # pip makes it at its first install, which may come later.
        if site.ENABLE_USER_SITE and site.getusersitepackages() not in sys.path:
            of_image = [place for place, path in enumerate(sys.path) if path.endswith("-packages")]
            sys.path.insert(min(of_image, default=len(sys.path)), site.getusersitepackages())

    def display(self, *values: object, **_: object) -> None:
        for value in values:
            self.output.send("result", **formats_of(value), is_main_result=False)

    def shell(self, command: str) -> None:
        self.output.catch_up()
        subprocess.run(command, shell=True, check=False)
        importlib.invalidate_caches()

    def find_spec(self, name: str, *_: object) -> None:
        """Finds nothing. Just before these are imported, it has `plt.show()` and `display` give results."""
        if name == "IPython.display":
            with contextlib.suppress(ImportError):
                vars(importlib.import_module("IPython.core.display_functions"))["display"] = self.display
        if name == "matplotlib.pyplot":
            backend = sys.modules[BACKEND] = types.ModuleType(BACKEND)
            canvas = __import__("matplotlib.backends.backend_agg", fromlist=["FigureCanvasAgg"]).FigureCanvasAgg
            vars(backend).update(FigureCanvas=canvas, show=self.show_figures)
            sys.modules["matplotlib"].rcParams["backend"] = f"module://{BACKEND}"

    def show_figures(self, *_: object, **__: object) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            self.display(*map(pyplot.figure, pyplot.get_fignums()))
            pyplot.close("all")

    def parse(self, code: str, name: str) -> ast.Module:
        """As in a notebook, `!ls` and `%pip install` are commands. Only a line that Python refuses can be one."""
        lines = re.split(r"\r\n?|\n", code)
        while True:
            try:
                return ast.parse("\n".join(lines), name)
            except SyntaxError as error:
                place = min(error.lineno or 1, len(lines)) - 1
                found = NOTEBOOK_LINE.fullmatch(lines[place])
                if not found:
                    raise
            indent, sign, rest = found.groups()
            if sign == "%" and not re.match(r"(pip|matplotlib)\b", rest):
                raise SyntaxError(f"the magic %{rest.split(' ')[0]} is not supported")
            statement = "pass" if sign == "%" and rest.startswith("matplotlib") else f"_shell({rest!r})"
            lines[place] = indent + statement

    def evaluate(self, tree: ast.Module | ast.Expression, name: str, mode: str) -> object:
        compiled = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(compiled, self.variables)
        return self.loop.run_until_complete(value) if compiled.co_flags & inspect.CO_COROUTINE else value

    def run(self, code: str, env: dict[str, str], count: int) -> None:
        name = f"<cell {count}>"
        importlib.invalidate_caches()
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        tree = self.parse(code, name)
        last = None
        if tree.body and isinstance(tree.body[-1], ast.Expr) and not code.rstrip().endswith(";"):
            last = ast.Expression(tree.body[-1].value)
            tree.body.pop()
        with variables_set(env):
            self.evaluate(tree, name, "exec")
            value = self.evaluate(last, name, "eval") if last else None
        if value is not None:
            self.variables["_"] = value
            self.output.send("result", **formats_of(value), is_main_result=True)
        self.show_figures()


@contextlib.contextmanager
def variables_set(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Bash:
    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        (theirs, to_shell), (from_shell, statuses) = os.pipe(), os.pipe()
        loop = f"""trap : INT; while IFS= read -r -d '' -u {theirs} _cell; do
            eval "$_cell" {theirs}<&- {statuses}>&-; echo $? >&{statuses}; done"""
        self.shell = subprocess.Popen(["bash", "-c", loop], pass_fds=(theirs, statuses))
        os.close(theirs)
        os.close(statuses)
        self.cells, self.statuses = os.fdopen(to_shell, "w", encoding="utf-8"), os.fdopen(from_shell)

    def run(self, code: str, env: dict[str, str], _: int) -> None:
        if self.shell.poll() is not None:
            self.start()
        given = "".join(f"{name}={shlex.quote(value)} " for name, value in env.items())
        self.cells.write(f"{given}eval {shlex.quote(code.replace(chr(0), ''))}\0")
        self.cells.flush()
        # The shell gets the interrupt too, and then gives its status.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = int(self.statuses.readline() or self.shell.wait())
        if status:
            raise subprocess.CalledProcessError(status, "bash")


def report(output: Output, error: BaseException) -> None:
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    output.send("error", name=type(error).__name__, value=str(error), traceback="".join(lines))


def main() -> None:
    cells = os.fdopen(os.dup(0), encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = Output()
    language = Bash() if sys.argv.pop() == "bash" else Python(output)
    signal.signal(signal.SIGUSR1, lambda *_: os.killpg(0, signal.SIGINT))
    signal.signal(signal.SIGINT, lambda *_: None)
    kernel = os.getpid()
    for count, line in enumerate(cells, 1):
        cell = json.loads(line)
        output.is_wanted = True
        output.send("number_of_executions", execution_count=count)
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                language.run(cell["code"], cell["env"], count)
            finally:
                signal.signal(signal.SIGINT, lambda *_: None)
        except BaseException as error:  # noqa: BLE001
            report(output, error)
        if os.getpid() != kernel:
            os._exit(0)
        output.finish()


main()
