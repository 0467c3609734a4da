"""`run_tool`, with the arguments and the result that `agentnode-sdk` has."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ._errors import Error
from ._link import Link, Request
from ._options import StrPath, as_time
from ._waiting import Returned, Steps

MODES = {"auto": "sandbox", "sandbox": "sandbox", "subprocess": "subprocess", "direct": "direct"}


@dataclass
class RunToolResult:
    success: bool
    result: Any = None
    error: str | None = None
    mode_used: str = "sandbox"
    duration_ms: float = 0.0
    timed_out: bool = False
    run_id: str | None = None
    policy: dict[str, Any] | None = None
    error_code: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass
class GuardDecision:
    """Why a call needs a yes."""

    action: str
    reason: str
    action_types: list[str] = field(default_factory=list)
    risk_level: str = "low"
    mitigations: list[str] = field(default_factory=list)
    source: str = "guard"
    guard_chain: list[str] = field(default_factory=list)


@dataclass
class ConsentIdentity:
    """A package that would use secrets, with their names and their hosts."""

    slug: str
    version: str
    artifact_hash: str
    env_key_names: list[str]
    allowed_domains: list[str]


Confirm = Callable[[str, str | None, GuardDecision, dict[str, Any]], object]
Consent = Callable[[ConsentIdentity], object]


@dataclass
class ToolCall:
    slug: str
    tool_name: str | None
    arguments: dict[str, Any]
    mode: str = "auto"
    timeout: float | None = 30.0
    lockfile_path: StrPath | None = None
    confirm: Confirm | None = None
    consent: Consent | None = None
    least_trust: str | None = None
    strings_name_files: bool = True

    def run(self) -> Steps[RunToolResult]:
        if self.mode not in MODES:
            raise ValueError(f"there is no mode {self.mode!r}; use 'auto', 'subprocess' or 'direct'")
        try:
            order = self._order()
            variables = {"AGENTNODE_LOCKFILE": os.fsdecode(self.lockfile_path)} if self.lockfile_path else {}
            with Link(variables) as link, Request(link, {"packages": {"call": order}}) as request:
                while True:
                    kind, content = yield from request.next()
                    if kind == "done":
                        return RunToolResult(**json.loads(content))
                    request.steer((yield from self._reply_to(content)))
        except Error as error:
            said = "; ".join(filter(None, (error.message, error.fix)))
            mode = "policy_denied" if error.code == "package_denied" else "config_error"
            return RunToolResult(False, error=said, mode_used=mode, error_code=error.code)

    def _order(self) -> dict[str, Any]:
        paths = []

        def as_json(value: object) -> str:
            if not isinstance(value, os.PathLike):
                raise TypeError(f"it has a {type(value).__name__}")
            paths.append(os.fsdecode(value))
            return paths[-1]

        try:
            arguments = json.dumps(self.arguments, default=as_json, allow_nan=False)
        except (TypeError, ValueError) as cause:
            raise Error("usage", f"the input can't be written as JSON: {cause}") from cause
        return {
            "slug": self.slug,
            "tool": self.tool_name,
            "input": arguments,
            "mode": MODES[self.mode],
            "timeout": "none" if self.timeout is None else as_time(self.timeout),
            "least_trust": self.least_trust,
            "naming": {"paths": paths, "by_strings": self.strings_name_files},
            "confirms": self.confirm is not None,
            "consents": self.consent is not None,
        }

    def _reply_to(self, question: dict[str, Any]) -> Steps[dict[str, Any]]:
        agreed, lifetime = False, ""
        if "consent" in question and self.consent:
            identity = ConsentIdentity(*(question["consent"][known.name] for known in fields(ConsentIdentity)))
            answer = yield Returned(self.consent(identity))
            agreed, lifetime = answer if isinstance(answer, tuple) else (answer, "")
        elif "decision" in question and self.confirm:
            decision = GuardDecision(**question["decision"])
            agreed = yield Returned(self.confirm(question["slug"], question["tool"], decision, question["entry"]))
        return {"agreed": bool(agreed), "lifetime": str(lifetime)}


def checked(arguments: dict[str, Any]) -> dict[str, Any]:
    """The SDK keeps this name for itself."""
    if "entry" in arguments:
        raise TypeError("run_tool() can't pass on an argument named 'entry'")
    return arguments
