"""Run code and agents that you don't trust, in sealed containers.

Start at `Sandbox`, or at `run` for a whole turn. The `agentnode` binary makes every decision; this package only
asks it. `_link.py` has how.
"""

from ._async import AsyncProcess, AsyncSandbox, run_async, run_tool_async
from ._errors import CommandFailed, Error
from ._options import Options
from ._results import Change, Completed, FileInfo, Output
from ._runtime import AgentNodeRuntime, ToolSpec
from ._sync import Process, Sandbox, run, run_tool
from ._tools import ConsentIdentity, GuardDecision, RunToolResult
from ._turns import Turn

__all__ = [
    "AgentNodeRuntime",
    "AsyncProcess",
    "AsyncSandbox",
    "Change",
    "CommandFailed",
    "Completed",
    "ConsentIdentity",
    "Error",
    "FileInfo",
    "GuardDecision",
    "Options",
    "Output",
    "Process",
    "RunToolResult",
    "Sandbox",
    "ToolSpec",
    "Turn",
    "run",
    "run_async",
    "run_tool",
    "run_tool_async",
]
