"""The same API for asyncio; `_sync.py` describes each call. It uses no threads, and a callback may be async.

Cancelling a call kills what it started.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from typing import Any, Self, Unpack

from ._commands import Command
from ._errors import Error
from ._options import Options, Seconds, StrPath
from ._results import Change, Completed, FileInfo, Output
from ._streams import MAX_OUTPUT, Collected, OnText
from ._sync import Steerable
from ._tools import Confirm, Consent, RunToolResult, ToolCall, checked
from ._turns import MAX_FILE, Event, Handle, Turn, handle_for
from ._waiting import finish_async


class AsyncProcess(Steerable):
    async def __aiter__(self) -> AsyncIterator[Output]:
        while piece := await finish_async(self._command.read()):
            yield piece

    async def write(self, data: str | bytes) -> None:
        await finish_async(self._command.streams.write(data))

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> Completed:
        return await finish_async(self._command.wait(Collected(max_output)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._command.close()


class AsyncSandbox:
    """As `Sandbox`. It starts in `async with`, or when it is awaited."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = options
        self._started: Handle | None = None

    @classmethod
    async def join(cls, turn: str, *, state_dir: StrPath | None = None) -> Self:
        joined = cls()
        joined._started = handle_for({"state_dir": state_dir})
        await finish_async(joined._started.join(turn))
        return joined

    @property
    def _handle(self) -> Handle:
        if self._started is None:
            raise Error("usage", "the sandbox has not started", "use `async with`, or await it")
        return self._started

    @property
    def id(self) -> str:
        return self._handle.id

    async def exec(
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
        started = Command(self._handle.link, self.id, command, cwd, env, timeout)
        return await finish_async(started.run(input, Collected(max_output, on_stdout, on_stderr), check))

    async def spawn(
        self,
        command: str | Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Seconds | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        started = Command(self._handle.link, self.id, command, cwd, env, timeout, terminal)
        await finish_async(self._handle.spawn(started))
        return AsyncProcess(started)

    async def read_file(self, path: StrPath, *, max_size: int = MAX_FILE) -> bytes:
        return await finish_async(self._handle.receive("read_file", path=os.fsdecode(path), limit=max_size))

    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        await finish_async(self._handle.write_file(path, data))

    async def list_files(self, path: StrPath = ".", *, depth: int = 1) -> list[FileInfo]:
        return await finish_async(self._handle.list_files(path, depth))

    async def copy_in(self, source: StrPath, destination: StrPath = ".") -> None:
        await finish_async(self._handle.copy_in(source, destination))

    async def copy_out(self, source: StrPath, destination: StrPath) -> None:
        await finish_async(self._handle.copy_out(source, destination))

    async def port(self, port: int | str) -> str:
        return await finish_async(self._handle.port(port))

    async def allow(self, *hosts: str) -> None:
        await finish_async(self._handle.ask("allow", hosts=hosts))

    async def changes(self) -> list[Change]:
        return await finish_async(self._handle.changes())

    async def diff(self) -> str:
        return await finish_async(self._handle.diff())

    async def patch(self) -> bytes:
        return await finish_async(self._handle.receive("diff", with_binary=True))

    async def apply(
        self, *paths: StrPath, branch: str | None = None, sensitive: bool = False, skip_sensitive: bool = False
    ) -> None:
        await finish_async(self._handle.apply(paths, branch, sensitive, skip_sensitive))

    async def discard(self) -> None:
        await finish_async(self._handle.ask("discard"))

    @property
    def receipt(self) -> dict[str, Any]:
        return self._handle.receipt

    async def close(self) -> None:
        if self._started is not None:
            await finish_async(self._started.close())

    async def __aenter__(self) -> Self:
        if self._started is None:
            self._started = handle_for(self._options)
            await finish_async(self._started.start(self._options))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


async def run_async(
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
    collected = Collected(max_output, on_stdout, on_stderr)
    steps = handle_for(options).run(options, prompt, command, input, collected, on_event, on_question, check)
    return await finish_async(steps)


async def run_tool_async(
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
    callbacks = confirmation_callback, mcp_consent_callback
    call = ToolCall(slug, tool_name, checked(kwargs), mode, timeout, lockfile_path, *callbacks)
    return await finish_async(call.run())
