"""Carries a request's input and output while its answer is awaited."""

from __future__ import annotations

import codecs
import contextlib
import socket
from collections.abc import Callable
from typing import Any, Literal

from ._link import BUFFER, Request
from ._results import Output
from ._waiting import Returned, Steps, Until

MAX_OUTPUT = 64 << 20
OnText = Callable[[str], object]
Stream = Literal["stdout", "stderr"]


def as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


class Streams:
    def __init__(self, request: Request, stdin: socket.socket | None, outputs: dict[Stream, socket.socket]) -> None:
        self.request = request
        self.answer: Any = None
        self._stdin = stdin
        self._unsent = memoryview(b"")
        self._outputs = outputs
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in outputs}
        self._is_answered = False

    def give(self, data: str | bytes | None) -> None:
        """All of the input. It is sent as the output is read, so neither waits for the other."""
        self._unsent = memoryview(as_bytes(data or b"")).cast("B")
        self._feed()

    def _feed(self) -> None:
        if self._stdin is None:
            return
        try:
            while self._unsent:
                self._unsent = self._unsent[self._stdin.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            # A command need not read its input.
            self._unsent = memoryview(b"")
        self.end_input()

    def write(self, data: str | bytes) -> Steps[None]:
        unsent = memoryview(as_bytes(data)).cast("B")
        while unsent:
            if self._stdin is None or self._stdin.fileno() < 0:
                raise BrokenPipeError("the command's stdin is closed")
            try:
                unsent = unsent[self._stdin.send(unsent) :]
            except BlockingIOError:
                yield Until(writable=[self._stdin])

    def end_input(self) -> None:
        stdin, self._stdin = self._stdin, None
        if stdin is not None:
            with contextlib.suppress(OSError):
                stdin.shutdown(socket.SHUT_WR)

    def next(self) -> Steps[Output | tuple[str, Any] | None]:
        """A piece of output, or a message. `None` once the answer has come, and all output before it."""
        while True:
            if self._unsent:
                self._feed()
            if piece := self._read():
                return piece
            if self._is_answered:
                return None
            match self.request.take():
                case ("done", answer):
                    self.answer, self._is_answered = answer, True
                case None:
                    wanted = self.request.waits_for()
                    feeding = [self._stdin] if self._unsent and self._stdin else []
                    yield Until([*wanted.readable, *self._outputs.values()], [*wanted.writable, *feeding])
                case message:
                    return message

    def _read(self) -> Output | None:
        for name, stream in list(self._outputs.items()):
            try:
                data = stream.recv(BUFFER)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            # One that never pauses must not keep the other waiting.
            del self._outputs[name]
            if data:
                self._outputs[name] = stream
            text = self._decoders[name].decode(data, final=not data)
            if data or text:
                return Output(name, data, text)
        return None


class Collected:
    """The end of each stream, up to a size."""

    def __init__(self, limit: int, on_stdout: OnText | None = None, on_stderr: OnText | None = None) -> None:
        self.truncated = False
        self._limit = limit
        self._kept = {"stdout": bytearray(), "stderr": bytearray()}
        self._callbacks = {"stdout": on_stdout, "stderr": on_stderr}

    def add(self, piece: Output) -> Steps[None]:
        kept = self._kept[piece.stream]
        kept += piece.data
        if len(kept) > self._limit:
            del kept[: len(kept) - self._limit]
            self.truncated = True
        callback = self._callbacks[piece.stream]
        # Even with no callback, this gives other tasks their turn beside a command that never pauses.
        yield Returned(callback(piece.text) if callback and piece.text else None)

    def of(self, stream: Stream) -> bytes:
        return bytes(self._kept[stream])

    def take_all(self, streams: Streams) -> Steps[None]:
        while piece := (yield from streams.next()):
            if isinstance(piece, Output):
                yield from self.add(piece)
