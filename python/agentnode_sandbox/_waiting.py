"""Lets one piece of code serve both the sync API and the async one.

An operation is a generator. Where it would block, it yields the sockets that it waits for; where it has called a
callback, it yields what that returned, which may need awaiting. `finish` and `finish_async` drive one to its end.
If they are interrupted or cancelled, they close it, and its `finally` blocks run.
"""

from __future__ import annotations

import asyncio
import inspect
import select
import socket
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Until:
    """Until any of these is ready, or perhaps sooner."""

    readable: Sequence[socket.socket] = ()
    writable: Sequence[socket.socket] = ()


@dataclass
class Returned:
    value: Any


Steps = Generator[Until | Returned, Any, T]


def finish(steps: Steps[T]) -> T:
    answer = None
    try:
        while True:
            match steps.send(answer):
                case Returned(value) if inspect.isawaitable(value):
                    raise TypeError("an async callback needs the async API")
                case Returned(value):
                    answer = value
                case Until(readable, writable):
                    poll = select.poll()
                    for one in readable:
                        poll.register(one, select.POLLIN)
                    for one in writable:
                        poll.register(one, select.POLLOUT)
                    poll.poll()
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()


async def finish_async(steps: Steps[T]) -> T:
    answer = None
    try:
        while True:
            match steps.send(answer):
                case Returned(value):
                    answer = await value if inspect.isawaitable(value) else value
                    await asyncio.sleep(0)
                case Until() as wanted:
                    await _ready(wanted)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()


async def _ready(wanted: Until) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    # The loop has one watcher for a descriptor, and another task may wait for the same socket, or close it.
    readable, writable = [one.dup() for one in wanted.readable], [one.dup() for one in wanted.writable]
    try:
        for one in readable:
            loop.add_reader(one, ready.set)
        for one in writable:
            loop.add_writer(one, ready.set)
        await ready.wait()
    finally:
        for one in readable + writable:
            loop.remove_reader(one)
            loop.remove_writer(one)
            one.close()
