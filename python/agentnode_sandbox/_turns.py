"""A turn and its changes, for both APIs."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

from ._commands import Command
from ._errors import error_from, has_ended
from ._link import Link, Request, ask
from ._options import Options, StrPath, as_argv, as_words, variables_of
from ._results import Change, Completed, FileInfo, Output
from ._streams import Collected, Streams
from ._waiting import Returned, Steps, finish

MAX_FILE = 1 << 30
# Of what a build or a setup step printed, for the error that it ends in.
SHOWN_OF_START = 4000
Event = dict[str, Any]


class Handle:
    """A turn that runs, or has ended."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.id = ""
        self.receipt: dict[str, Any] = {}
        self.link = Link(variables)
        self._spawned: set[Command] = set()
        self._running: Request | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.link.close)
        self.release = weakref.finalize(self, self._cleanup.close)

    def _order(self, options: Options, prompt: str | None, command: list[str], is_idle: bool) -> Streams:
        keys = dict(options.get("keys") or {})
        order = {"options": as_words(options), "prompt": prompt, "command": command, "is_idle": is_idle, "keys": keys}
        self._running = self._cleanup.enter_context(Request(self.link, {"run": order}, streams=3))
        stdin, stdout, stderr = self._running.streams
        return Streams(self._running, stdin, {"stdout": stdout, "stderr": stderr})

    @contextlib.contextmanager
    def _released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    def _note_end(self, ending: dict[str, Any], said: bytes = b"") -> None:
        self.id, self.receipt = ending["id"], ending["receipt"]
        self.release()
        if ending["error"]:
            error = error_from(ending["error"])
            error.receipt = self.receipt
            if said:
                error.add_note(re.sub(r"[^\n -~]", "?", said.decode(errors="replace")))
            raise error

    def start(self, options: Options) -> Steps[None]:
        with self._released_on_error():
            streams = self._order(options, None, [], is_idle=True)
            said = Collected(SHOWN_OF_START)
            while piece := (yield from streams.next()):
                if not isinstance(piece, Output):
                    self.id = piece[1]["turn"]
                    return
                yield from said.add(piece)
            self._note_end(streams.answer, said.of("stderr"))
            raise has_ended()

    def join(self, name: str) -> Steps[None]:
        with self._released_on_error():
            self.id = yield from ask(self.link, {"join": {"name": name}})

    def run(
        self,
        options: Options,
        prompt: str | None,
        command: str | Sequence[StrPath] | None,
        data: str | bytes | None,
        collected: Collected,
        on_event: Callable[[Event], object] | None,
        on_question: Callable[[Event], object] | None,
        check: bool,
    ) -> Steps[Turn]:
        with self._released_on_error():
            if isinstance(command, str) and options.get("agent"):
                raise TypeError("give an agent its task as `prompt=`, and any arguments as a list")
            streams = self._order(options, prompt, as_argv(command or []), is_idle=False)
            streams.give(data)
            while piece := (yield from streams.next()):
                if isinstance(piece, Output):
                    yield from collected.add(piece)
                    continue
                _, event = piece
                if on_event:
                    yield Returned(on_event(event))
                if on_question and event["event"] == "question":
                    allowed = yield Returned(on_question(event))
                    streams.request.steer({"answer": {"id": event["id"], "allowed": bool(allowed)}})
        self._note_end(streams.answer)
        limit = streams.answer["receipt"]["outcome"]["limit"]
        output = collected.of("stdout"), collected.of("stderr")
        turn = Turn(streams.answer["exit_code"], *output, limit == "time", collected.truncated, limit, _handle=self)
        if check:
            turn.check()
        return turn

    def close(self) -> Steps[None]:
        running, self._running = self._running, None
        try:
            if running is not None and self.release.alive and running.is_of_this_process():
                running.steer({"control": "Stop"})
                _, ending = yield from running.next()
                self._note_end(ending)
        finally:
            self.release()
            self._spawned.clear()

    def spawn(self, command: Command) -> Steps[None]:
        """It goes on though its caller lets go of it."""
        yield from command.start()
        self._spawned -= {one for one in list(self._spawned) if one.has_ended()}
        self._spawned.add(command)

    @contextlib.contextmanager
    def _request(self, name: str, streams: int, order: dict[str, Any]) -> Iterator[Request]:
        with contextlib.ExitStack() as stack:
            link = self.link
            if not self.release.alive and name in ("changes", "diff", "apply", "discard"):
                # Its changes outlast it.
                link = stack.enter_context(Link(link.variables, link.cwd))
            yield stack.enter_context(Request(link, {"of_turn": {"turn": self.id, "ask": {name: order}}}, streams))

    def ask(self, name: str, **order: Any) -> Steps[Any]:
        with self._request(name, 0, order) as request:
            _, answer = yield from request.next()
            return answer

    def receive(self, name: str, **order: Any) -> Steps[bytes]:
        with self._request(name, 1, order) as request:
            collected = Collected(1 << 62)
            yield from collected.take_all(Streams(request, None, {"stdout": request.streams[0]}))
            return collected.of("stdout")

    def write_file(self, path: StrPath, data: str | bytes) -> Steps[None]:
        with self._request("write_file", 1, {"path": os.fsdecode(path)}) as request:
            streams = Streams(request, request.streams[0], {})
            streams.give(data)
            yield from streams.next()

    def list_files(self, path: StrPath, depth: int) -> Steps[list[FileInfo]]:
        entries = yield from self.ask("list_files", path=os.fsdecode(path), depth=depth)
        return [
            FileInfo(
                one["path"],
                one["size"],
                one["mode"],
                datetime.fromisoformat(one["modified"]),
                one["is_directory"],
                one["target"],
            )
            for one in entries
        ]

    def copy_in(self, source: StrPath, destination: StrPath) -> Steps[None]:
        # `abspath` would drop a final `/.`, which means what is in a directory.
        whole = os.path.join(os.getcwd(), source)
        yield from self.ask("copy_in", **{"from": whole, "to": os.fsdecode(destination)})

    def copy_out(self, source: StrPath, destination: StrPath) -> Steps[None]:
        whole = os.path.join(os.getcwd(), destination)
        yield from self.ask("copy_out", **{"from": os.fsdecode(source), "to": whole})

    def port(self, port: int | str) -> Steps[str]:
        host_port = yield from self.ask("port", port=str(port))
        return f"127.0.0.1:{host_port}"

    def changes(self) -> Steps[list[Change]]:
        summaries = yield from self.ask("changes")
        return [Change(*(one[known.name] for known in fields(Change))) for one in summaries]

    def diff(self) -> Steps[str]:
        return (yield from self.receive("diff", with_binary=False)).decode(errors="replace")

    def apply(self, paths: Sequence[StrPath], branch: str | None, sensitive: bool, skip: bool) -> Steps[None]:
        names = [os.fsdecode(path) for path in paths]
        yield from self.ask("apply", paths=names, branch=branch, sensitive=sensitive, skip_sensitive=skip)


def handle_for(options: Options) -> Handle:
    # Before a process is started for nothing.
    as_words(options)
    return Handle(variables_of(options))


class Reviewable:
    """A turn's changes to its workspace. They can be had while it runs, and after its end."""

    _handle: Handle

    @property
    def id(self) -> str:
        """For `agentnode diff`, `exec`, `receipt` and the other commands."""
        return self._handle.id

    def changes(self) -> list[Change]:
        return finish(self._handle.changes())

    def diff(self) -> str:
        """To be read. Binary files are only named."""
        return finish(self._handle.diff())

    def patch(self) -> bytes:
        """For `git apply`, with binary files too."""
        return finish(self._handle.receive("diff", with_binary=True))

    def apply(
        self, *paths: StrPath, branch: str | None = None, sensitive: bool = False, skip_sensitive: bool = False
    ) -> None:
        """Writes them, or those at `paths`, into your files. On a conflict or a sensitive file, none is written."""
        finish(self._handle.apply(paths, branch, sensitive, skip_sensitive))

    def discard(self) -> None:
        """Drops them, once the turn has ended."""
        finish(self._handle.ask("discard"))


@dataclass(frozen=True, repr=False)
class Turn(Completed, Reviewable):
    """A turn that has ended: its command's result, its receipt, and its changes."""

    _handle: Handle = field(kw_only=True)

    @property
    def receipt(self) -> dict[str, Any]:
        return self._handle.receipt
