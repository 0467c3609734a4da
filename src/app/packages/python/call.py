"""Calls one function of a package. It shares a process with that package, so it enforces nothing.

The host sends one JSON line, and gets one back with a `result` or an `error`. An agent may ask for
tools and models in between.
"""

from __future__ import annotations

import json
import os
import site
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every call.
if TYPE_CHECKING:
    from typing import Any


class Host:
    """The real stdin and stdout. What the package prints goes to stderr."""

    def __init__(self) -> None:
        self.incoming, self.outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, message: dict[str, Any]) -> None:
        # JSON has no NaN and no key twice; reading it back settles both.
        plain = json.loads(json.dumps(message), parse_constant=lambda _: None)
        self.outgoing.write(json.dumps(plain, ensure_ascii=False).encode(errors="replace") + b"\n")
        self.outgoing.flush()

    def receive(self) -> Any:
        return json.loads(self.incoming.readline())


def find(job: dict[str, Any]) -> Any:
    __import__(job["module"])
    for name in job["functions"]:
        if callable(function := getattr(sys.modules[job["module"]], name, None)):
            return function
    raise AttributeError(f"{job['module']} has no function {' or '.join(job['functions'])}")


def call(job: dict[str, Any], host: Host) -> Any:
    leading = []
    if "agent" in job:
        from agent_context import AgentContext

        leading.append(AgentContext(host, **job["agent"]))
    root = job["root"]
    sys.path[0] = root
    site.addsitedir(root)
    os.environ["PATH"] = os.pathsep.join([f"{root}/bin", os.environ.get("PATH", os.defpath)])
    os.environ["PYTHONPATH"] = root
    function = find(job)
    if "arguments" not in job:
        return None
    result = function(*leading, **job["arguments"])
    if hasattr(result, "__await__"):
        import asyncio

        async def awaited() -> Any:
            return await result

        return asyncio.run(awaited())
    return result


def main() -> None:
    host, status = Host(), 0
    try:
        result = call(host.receive(), host)
        try:
            host.send({"result": result})
        except (TypeError, ValueError, RecursionError):
            host.send({"result": {"__agentnode_fallback_repr__": True, "repr": repr(result)[:2000]}})
    except BaseException as error:  # noqa: BLE001 - sys.exit() in a tool is its failure too
        host.send({"error": f"{type(error).__name__}: {error}"[:10_000]})
        status = 1
    sys.stdout.flush()
    # A thread that the package left running must not hold the turn.
    os._exit(status)


if __name__ == "__main__":
    main()
