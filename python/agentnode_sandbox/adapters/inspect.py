"""Inspect's sandbox `agentnode`. Each sample gets a turn of its own.

The config is a policy's name or file, or an `AgentnodeConfig`.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any, Literal, cast, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from .. import AsyncSandbox, Error, Options

FOR_DOCKER = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
OWN_USER = (None, "agent", "1000", "1000:1000")


class AgentnodeConfig(BaseModel):
    """The options of `Sandbox`, as in `AgentnodeConfig(image="python", allow=["@pip"])`. Inspect logs them."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def _options_of(config: SandboxEnvironmentConfigType | None) -> Options:
    if isinstance(config, AgentnodeConfig):
        options = config.model_dump()
    elif isinstance(config, str | None):
        options = {"policy": config}
    else:
        raise TypeError("the sandbox `agentnode` takes a policy or an AgentnodeConfig, and no Compose file")
    if "keys" in options:
        raise ValueError("`keys` would be written to the evaluation's log; set the provider's variable")
    if not options.get("policy"):
        # Inspect has its own time limits.
        options.setdefault("timeout", "none")
    return cast(Options, options)


@contextlib.contextmanager
def _as_user(user: str | None) -> Iterator[None]:
    if user not in OWN_USER:
        raise SandboxUserUnsupportedError(f"a sandbox has only the user `agent`, and not {user!r}")
    try:
        yield
    except Error as error:
        if error.code in ("turn_ended", "runner_died", "guest_failed"):
            raise SandboxUnavailableError(str(error)) from error
        raise


@contextlib.contextmanager
def _naming(file: str) -> Iterator[None]:
    """Inspect tells the model an error's `strerror` and `filename`."""
    try:
        yield
    except Error as error:
        if isinstance(error, OSError):
            raise OSError(error.errno, "; ".join(filter(None, [error.message, error.fix])), file) from error
        raise


@sandboxenv(name="agentnode")
class AgentnodeSandbox(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return AgentnodeConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int | None:
        return 64

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        unread = [name for name in FOR_DOCKER if os.path.exists(name)]
        if config is None and unread:
            logging.getLogger("agentnode_sandbox").warning(
                f"{unread[0]} is not read, so the samples get the default image and no services; "
                "give the sandbox a policy with an [environment], as in `--sandbox agentnode:FILE.toml`"
            )

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(await AsyncSandbox(**_options_of(config)))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            sandbox = environment.as_type(cls).sandbox
            await asyncio.shield(sandbox.close())

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _as_user(user):
            try:
                done = await self.sandbox.exec(cmd, input=input, cwd=cwd, env=env, timeout=timeout, max_output=limit)
            except Error as error:
                if error.code == "command_not_executable" and "ermission denied" in error.message:
                    raise PermissionError(errno.EACCES, error.message, cmd[0]) from error
                statuses = {"command_not_found": 127, "command_not_executable": 126, "usage": 126}
                if error.code not in statuses:
                    raise
                return ExecResult(False, statuses[error.code], "", f"{error.message}\n")
        if done.timed_out:
            raise TimeoutError(f"the command did not end within {timeout} seconds")
        return ExecResult(done.exit_code == 0, done.exit_code, done.stdout, done.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_user(user), _naming(file):
            await self.sandbox.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with _as_user(user), _naming(file):
            try:
                content = await self.sandbox.read_file(file, max_size=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
            except Error as error:
                if error.code == "file_too_large":
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
                raise
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        with _as_user(user):
            command = shlex.join([sys.executable, "-m", "agentnode_sandbox", "exec", self.sandbox.id])
            return SandboxConnection(type="agentnode", command=command)
