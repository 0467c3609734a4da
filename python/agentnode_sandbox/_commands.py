"""A command in a sandbox, for both APIs."""

from __future__ import annotations

import os
import signal
import weakref
from collections.abc import Mapping, Sequence

from ._link import Link, Request
from ._options import Seconds, StrPath, as_argv, as_time
from ._results import Completed, Output
from ._streams import Collected, Streams
from ._waiting import Steps

SIGNALS = {
    signal.SIGHUP: "Hangup",
    signal.SIGINT: "Interrupt",
    signal.SIGQUIT: "Quit",
    signal.SIGTERM: "Terminate",
    signal.SIGUSR1: "User1",
    signal.SIGUSR2: "User2",
}


class Command:
    """It is killed if it is closed before its end."""

    def __init__(
        self,
        link: Link,
        turn: str,
        command: str | Sequence[StrPath],
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        timeout: Seconds | None,
        terminal: tuple[int, int] | None = None,
    ) -> None:
        order = {
            "argv": as_argv(command),
            "env": dict(env or {}),
            "cwd": None if cwd is None else os.fsdecode(cwd),
            "timeout": None if timeout is None else as_time(timeout),
            "terminal": terminal,
        }
        request = Request(link, {"of_turn": {"turn": turn, "ask": {"exec": order}}}, streams=3)
        stdin, stdout, stderr = request.streams
        self.streams = Streams(request, stdin, {"stdout": stdout, "stderr": stderr})
        self.close = weakref.finalize(self, request.close)
        self.pid = 0
        self._completed: Completed | None = None

    def start(self) -> Steps[None]:
        try:
            _, self.pid = yield from self.streams.request.next()
        except BaseException:
            self.close()
            raise

    def has_ended(self) -> bool:
        return not self.close.alive or self.streams.request.is_over()

    def read(self) -> Steps[Output | None]:
        piece = yield from self.streams.next()
        return piece if isinstance(piece, Output) else None

    def wait(self, collected: Collected) -> Steps[Completed]:
        if self._completed is None:
            yield from collected.take_all(self.streams)
            output = collected.of("stdout"), collected.of("stderr")
            ending = self.streams.answer
            self._completed = Completed(
                ending["exit_code"], *output, ending["timed_out"], collected.truncated, ending["limit"]
            )
            self.close()
        return self._completed

    def run(self, data: str | bytes | None, collected: Collected, check: bool) -> Steps[Completed]:
        try:
            yield from self.start()
            self.streams.give(data)
            completed = yield from self.wait(collected)
        finally:
            self.close()
        if check:
            completed.check()
        return completed

    def send_signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            self.streams.request.steer({"control": "Kill"})
        elif number in SIGNALS:
            self.streams.request.steer({"control": {"Signal": SIGNALS[signal.Signals(number)]}})
        else:
            raise ValueError(f"signal {number} can't be sent; run `kill` in the sandbox")

    def resize(self, rows: int, columns: int) -> None:
        self.streams.request.steer({"control": {"Resize": [rows, columns]}})
