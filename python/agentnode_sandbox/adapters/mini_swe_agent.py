"""An environment for mini-swe-agent: `environment_class: agentnode_sandbox.adapters.mini_swe_agent.Environment`."""

from __future__ import annotations

from typing import Any, cast

from minisweagent.exceptions import Submitted
from pydantic import BaseModel, ConfigDict

from .. import Error, Options, Sandbox
from ._shell import merged

SUBMITS = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
MAX_OUTPUT = 10 << 20


class Config(BaseModel):
    """Any other key is an option of `Sandbox`."""

    model_config = ConfigDict(extra="allow")

    cwd: str = ""
    env: dict[str, str] = {}
    timeout: int = 30
    """For each command, in seconds."""
    container_timeout: str = "2h"


class Environment:
    def __init__(self, **settings: Any) -> None:
        # The config is saved with the trajectory.
        keys = settings.pop("keys", None)
        self.config = Config(**settings)
        options = {**(self.config.model_extra or {}), "timeout": self.config.container_timeout, "keys": keys}
        self.sandbox = Sandbox(**cast(Options, options))

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        limit = timeout or self.config.timeout
        try:
            done = self.sandbox.exec(
                merged(action.get("command", "")),
                cwd=cwd or self.config.cwd or None,
                env=self.config.env,
                timeout=limit or None,
                max_output=MAX_OUTPUT,
            )
        except Error as error:
            # With no sandbox, more calls of the model would be paid for nothing.
            if error.code not in ("usage", "command_not_executable"):
                raise
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        if done.timed_out:
            said = f"The command timed out after {limit} seconds, and was killed."
            return {"output": done.stdout, "returncode": -1, "exception_info": said}
        first, _, submission = done.stdout.lstrip().partition("\n")
        if done.exit_code == 0 and first.strip() == SUBMITS:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": done.stdout, "returncode": done.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        """Its prompts describe the machine, so these are the sandbox's. None of this process's variables is given."""
        if not hasattr(self, "_machine"):
            said = self.sandbox.exec("for part in s n r v m; do uname -$part; done").stdout.splitlines()
            self._machine = dict(zip(("system", "node", "release", "version", "machine"), said, strict=False))
        return {**self.config.model_dump(), **self._machine, **more}

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config, "turn": self.sandbox.id}}

    def cleanup(self) -> None:
        self.sandbox.close()
