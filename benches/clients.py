"""Times the Python clients for `programs.py`, and prints JSON: ours, and then the baseline's."""

from __future__ import annotations

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from unittest.mock import AsyncMock, patch

Work = Callable[[], Awaitable[object]]


async def interleave(rounds: int, *works: Work) -> list[list[float]]:
    """In milliseconds. The first round only warms the caches."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for own, work in zip(times, works, strict=True):
            await asyncio.sleep(0.25)
            started = time.perf_counter()
            await work()
            own.append((time.perf_counter() - started) * 1000)
    return [own[1:] for own in times]


async def python(image: str) -> object:
    from agentnode_sandbox import AsyncSandbox
    from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment as Docker

    # Inspect's own usual service, on our image.
    service = {"command": "tail -f /dev/null", "init": True, "network_mode": "none", "stop_grace_period": "1s"}
    config = str(Path("compose.yaml").absolute())
    Path(config).write_text(json.dumps({"services": {"default": {"image": image, "x-local": True, **service}}}))

    async def ours() -> None:
        async with AsyncSandbox() as box:
            await box.exec(["true"], check=True)

    async def theirs() -> None:
        made = await Docker.sample_init("bench", config, {})
        assert (await made["default"].exec(["true"])).success
        await Docker.sample_cleanup("bench", config, made, False)

    # It would refuse an engine older than 24, though nothing that is timed here needs one.
    with patch("inspect_ai.util._sandbox.docker.docker.validate_prereqs", AsyncMock()):
        await Docker.task_init("bench", config)
    try:
        whole = await interleave(15, ours, theirs)
        made = await Docker.sample_init("bench", config, {})
        async with AsyncSandbox() as box:
            one = await interleave(30, lambda: box.exec(["true"], check=True), lambda: made["default"].exec(["true"]))
        await Docker.sample_cleanup("bench", config, made, False)
    finally:
        await Docker.task_cleanup("bench", config, True)
    return {"whole": whole, "exec": one}


async def e2b(*baseline: str) -> object:
    from e2b import AsyncSandbox

    async def ours() -> None:
        box = await AsyncSandbox.create()
        await box.commands.run("true")
        assert await box.kill()

    return await interleave(30, ours, lambda: asyncio.to_thread(subprocess.run, baseline, check=True))


async def fill(count: str) -> object:
    """Adds sandboxes, all at once. It then uses each that the server has, and gives their number."""
    from e2b import AsyncSandbox

    async def use(sandbox_id: str) -> None:
        box = await AsyncSandbox.connect(sandbox_id)
        await box.files.write("whose", sandbox_id)
        assert (await box.commands.run("cat whose")).stdout == sandbox_id

    await asyncio.gather(*(AsyncSandbox.create() for _ in range(int(count))))
    pages, live = AsyncSandbox.list(), []
    while pages.has_next:
        live += await pages.next_items()
    await asyncio.gather(*(use(one.sandbox_id) for one in live))
    return len(live)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
