"""The child process that does the work, `agentnode link`, and one request to it.

The link's stdin is a socket. A request is a connection that is sent over that, with the streams that it needs.
When the socket closes, or this process ends, the link ends its turns and exits. `src/cli/link/protocol.rs` has
the requests.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import select
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ._binary import find_binary
from ._errors import Error, error_from, has_ended
from ._waiting import Steps, Until

VERSION = b"\x01"
BUFFER = 256 << 10

log = logging.getLogger("agentnode_sandbox")


class Link:
    def __init__(self, variables: Mapping[str, str], cwd: str | None = None) -> None:
        self.variables = variables
        self.cwd = cwd or os.getcwd()
        self._socket, theirs = socket.socketpair()
        binary = find_binary()
        try:
            # In a session of its own, so that Ctrl-C reaches it only through us.
            self._process = subprocess.Popen(
                [binary, "link"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={**os.environ, **variables},
                cwd=self.cwd,
                start_new_session=True,
            )
        except OSError as cause:
            self._socket.close()
            raise Error("state_failed", f"cannot start {binary}: {cause}", retryable=True) from cause
        finally:
            theirs.close()
        self._maker = os.getpid()

    def send(self, sockets: Sequence[int]) -> None:
        try:
            socket.send_fds(self._socket, [VERSION], sockets)
        except OSError as cause:
            raise (has_ended() if self._socket.fileno() < 0 else _died()) from cause

    def close(self) -> None:
        """It then kills what still runs, and exits. In a copy of this process that `fork` made, nothing ends."""
        if self._socket.fileno() < 0:
            return
        if os.getpid() == self._maker:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
                threading.Thread(target=self._process.wait, daemon=True).start()
        self._socket.close()

    def __enter__(self) -> Link:  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _died() -> Error:
    return Error("runner_died", "the agentnode process has ended", "start another sandbox", retryable=True)


class Request:
    """Closing it before its answer has come ends what it asked for."""

    def __init__(self, link: Link, ask: object, streams: int = 0) -> None:
        self._unsent = memoryview(_as_line(ask))
        self._unread = bytearray()
        self._searched = 0
        self._maker = os.getpid()
        pairs = [socket.socketpair() for _ in range(streams + 1)]
        *self.streams, self.connection = [ours for ours, _ in pairs]
        try:
            link.send([theirs.fileno() for _, theirs in pairs])
        except BaseException:
            self.close()
            raise
        finally:
            for _, one in pairs:
                one.close()
        for ours, _ in pairs:
            ours.setblocking(False)

    def steer(self, message: object) -> None:
        """A request that is over needs no steering."""
        with contextlib.suppress(OSError):
            self.connection.send(_as_line(message))

    def waits_for(self) -> Until:
        return Until(writable=[self.connection]) if self._unsent else Until(readable=[self.connection])

    def take(self) -> tuple[str, Any] | None:
        """The next message's kind and content, if it has come. An error is raised."""
        while True:
            end = self._unread.find(b"\n", self._searched)
            self._searched = len(self._unread) if end < 0 else 0
            if end < 0:
                if not self._exchange():
                    return None
                continue
            ((kind, content),) = json.loads(self._unread[:end]).items()
            del self._unread[: end + 1]
            if kind == "error":
                raise error_from(content)
            if kind != "notice":
                return kind, content
            log.warning("%s", content.removeprefix("warning: "))

    def _exchange(self) -> bool:
        if self.connection.fileno() < 0:
            raise has_ended()
        try:
            while self._unsent:
                self._unsent = self._unsent[self.connection.send(self._unsent) :]
            received = self.connection.recv(BUFFER)
        except BlockingIOError:
            return False
        except OSError as cause:
            raise _died() from cause
        if not received:
            raise _died()
        self._unread += received
        return True

    def next(self) -> Steps[tuple[str, Any]]:
        while (message := self.take()) is None:
            yield self.waits_for()
        return message

    def close(self) -> None:
        for one in (self.connection, *self.streams):
            # A copy of this process may have it open too, and must end nothing itself.
            if self.is_of_this_process():
                with contextlib.suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)
            one.close()

    def is_over(self) -> bool:
        """Whether the link has said all that it will."""
        poll = select.poll()
        poll.register(self.connection, select.POLLHUP)
        return bool(poll.poll(0))

    def is_of_this_process(self) -> bool:
        return os.getpid() == self._maker

    def __enter__(self) -> Request:  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def ask(link: Link, asked: object) -> Steps[Any]:
    with Request(link, asked) as request:
        _, answer = yield from request.next()
        return answer
