"""The API whose calls block. Any number of threads may use one sandbox."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from ._commands import Command
from ._options import Options, Seconds, StrPath
from ._results import Completed, FileInfo, Output
from ._streams import MAX_OUTPUT, Collected, OnText
from ._tools import Confirm, Consent, RunToolResult, ToolCall, checked
from ._turns import MAX_FILE, Event, Reviewable, Turn, handle_for
from ._waiting import finish


class Steerable:
    def __init__(self, command: Command) -> None:
        self._command = command

    @property
    def pid(self) -> int:
        """In the sandbox."""
        return self._command.pid

    def close_stdin(self) -> None:
        self._command.streams.end_input()

    def send_signal(self, number: int) -> None:
        """One of HUP, INT, QUIT, TERM, USR1, USR2 and KILL. A second INT kills it."""
        self._command.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kills it, and what it started."""
        self.send_signal(signal.SIGKILL)

    def resize(self, rows: int, columns: int) -> None:
        self._command.resize(rows, columns)


class Process(Steerable):
    """A command that runs. Iterating gives its output as it comes; while nobody reads that, it may have to wait."""

    def __iter__(self) -> Iterator[Output]:
        while piece := finish(self._command.read()):
            yield piece

    def write(self, data: str | bytes) -> None:
        finish(self._command.streams.write(data))

    def wait(self, *, max_output: int = MAX_OUTPUT) -> Completed:
        """The result has the output that was not yet read."""
        return finish(self._command.wait(Collected(max_output)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kills it, if it still runs."""
        self._command.close()


class Sandbox(Reviewable):
    """A sealed container to work in. With no options, it has no network, no model and none of your files.

    It runs from its making until `close`, its `timeout`, or the end of this process. A relative path in it starts in
    the workspace, and `~/` is its home directory.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._handle = handle_for(options)
        finish(self._handle.start(options))

    @classmethod
    def join(cls, turn: str, *, state_dir: StrPath | None = None) -> Self:
        """Works in a turn that runs already, by its id or its session. `close` leaves that one running."""
        joined = cls.__new__(cls)
        joined._handle = handle_for({"state_dir": state_dir})
        finish(joined._handle.join(turn))
        return joined

    def exec(
        self,
        command: str | Sequence[StrPath],
        *,
        input: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Seconds | None = None,
        check: bool = False,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Completed:
        """Runs a command to its end. A string runs by `sh -c`. The callbacks get its output as it comes."""
        started = Command(self._handle.link, self.id, command, cwd, env, timeout)
        return finish(started.run(input, Collected(max_output, on_stdout, on_stderr), check))

    def spawn(
        self,
        command: str | Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Seconds | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Starts a command, and returns at once. `terminal` gives it one, of these rows and columns."""
        started = Command(self._handle.link, self.id, command, cwd, env, timeout, terminal)
        finish(self._handle.spawn(started))
        return Process(started)

    def read_file(self, path: StrPath, *, max_size: int = MAX_FILE) -> bytes:
        return finish(self._handle.receive("read_file", path=os.fsdecode(path), limit=max_size))

    def write_file(self, path: StrPath, data: str | bytes) -> None:
        """It makes the directories above it."""
        finish(self._handle.write_file(path, data))

    def list_files(self, path: StrPath = ".", *, depth: int = 1) -> list[FileInfo]:
        return finish(self._handle.list_files(path, depth))

    def copy_in(self, source: StrPath, destination: StrPath = ".") -> None:
        """A file or a directory of yours, as by `agentnode cp`."""
        finish(self._handle.copy_in(source, destination))

    def copy_out(self, source: StrPath, destination: StrPath) -> None:
        finish(self._handle.copy_out(source, destination))

    def port(self, port: int | str) -> str:
        """Publishes it if need be, and returns `127.0.0.1:HOSTPORT`."""
        return finish(self._handle.port(port))

    def allow(self, *hosts: str) -> None:
        """Lets it reach more hosts or presets, within your ceiling."""
        finish(self._handle.ask("allow", hosts=hosts))

    @property
    def receipt(self) -> dict[str, Any]:
        """The signed receipt. It is empty until the sandbox is closed."""
        return self._handle.receipt

    def close(self) -> None:
        """Ends it, and returns once nothing of it is left. Its changes stay pending."""
        finish(self._handle.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"


def run(
    command: str | Sequence[StrPath] | None = None,
    *,
    prompt: str | None = None,
    input: str | bytes | None = None,
    check: bool = False,
    on_stdout: OnText | None = None,
    on_stderr: OnText | None = None,
    on_event: Callable[[Event], object] | None = None,
    on_question: Callable[[Event], object] | None = None,
    max_output: int = MAX_OUTPUT,
    **options: Unpack[Options],
) -> Turn:
    """Runs a whole turn, as `agentnode run` does: a command, or an `agent` with a `prompt`.

    `on_question` returns whether to allow what the turn has been told to `ask` about.
    """
    collected = Collected(max_output, on_stdout, on_stderr)
    return finish(handle_for(options).run(options, prompt, command, input, collected, on_event, on_question, check))


def run_tool(
    slug: str,
    tool_name: str | None = None,
    *,
    mode: str = "auto",
    timeout: float | None = 30.0,
    lockfile_path: StrPath | None = None,
    confirmation_callback: Confirm | None = None,
    mcp_consent_callback: Consent | None = None,
    **kwargs: Any,
) -> RunToolResult:
    """Calls an installed package in a turn of its own. As in `agentnode-sdk`, a failure is returned, not raised."""
    callbacks = confirmation_callback, mcp_consent_callback
    return finish(ToolCall(slug, tool_name, checked(kwargs), mode, timeout, lockfile_path, *callbacks).run())
