"""The `context` that an agent package is called with. The host enforces every limit that matters."""

from __future__ import annotations

import functools
import json
import threading
import time
from collections.abc import Callable
from typing import Any

FAILURES_TO_OPEN = 3
SECONDS_OPEN = 30.0


class AgentLimitExceeded(RuntimeError):
    """A limit of the manifest's is used up."""


class AgentTerminated(RuntimeError):
    """Too many tool calls failed in a row."""


class NotAllowed(PermissionError, RuntimeError):
    """Agents written for the host catch the first of these, and those for the sandbox the second."""


class Record(dict[str, Any]):
    """Reads as a dict and as an object, since agents are written for either."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def names_a_tool(method: Callable[..., Any]) -> Callable[..., Any]:
    """`slug` and `tool_name` may be keywords; once given by position, those keywords are the tool's own."""

    @functools.wraps(method)
    def call(self: Any, /, *names: str | None, **arguments: Any) -> Any:
        slug = names[0] if names else arguments.pop("slug")
        tool = names[1] if len(names) > 1 else arguments.pop("tool_name", None)
        return method(self, slug, tool, **arguments)

    return call


class AgentContext:
    def __init__(self, host: Any, **terms: Any) -> None:
        self._host, self._turn_to_speak = host, threading.Lock()
        self.goal: str = terms["goal"]
        self.run_id: str = terms["run_id"]
        self.system_prompt: str | None = terms["system_prompt"]
        self.allowed_packages: list[str] = terms["allowed_packages"]
        self.max_tool_calls: int = terms["max_tool_calls"]
        self.max_iterations: int = terms["max_iterations"]
        self.llm = terms["llm"] and Record(terms["llm"])
        self.iteration = self.tool_calls_made = self.llm_calls_made = 0
        self._errors_allowed: int | None = terms["stop_on_consecutive_errors"]
        self._errors_running = 0
        self._failures: dict[str, list[float]] = {}

    def _ask(self, kind: str, **request: Any) -> Any:
        with self._turn_to_speak:
            self._host.send({"ask": kind, **request})
            reply = self._host.receive()
        if "refused" in reply:
            raise {"allowlist": NotAllowed, "limit": AgentLimitExceeded}.get(reply["refused"], RuntimeError)(
                reply["why"]
            )
        return reply["answer"]

    @property
    def tools_remaining(self) -> int:
        return max(0, self.max_tool_calls - self.tool_calls_made)

    def next_iteration(self) -> None:
        self.iteration += 1
        if self.iteration > self.max_iterations:
            raise AgentLimitExceeded(f"the agent is past max_iterations, {self.max_iterations}")

    def _call(self, slug: str, tool: str | None, arguments: dict[str, Any]) -> Record:
        if self._breaker(slug) == "open":
            return Record(success=False, result=None, error=f"{slug} keeps failing", mode_used="circuit_breaker")
        outcome = Record({"result": None, "error": None} | self._ask("tool", slug=slug, tool=tool, arguments=arguments))
        self.tool_calls_made += 1
        self._failures[slug] = [] if outcome.success else [*self._failures.get(slug, []), time.monotonic()]
        return outcome

    def _counted(self, outcome: Record) -> Record:
        self._errors_running = 0 if outcome.success else self._errors_running + 1
        if self._errors_allowed and self._errors_running >= self._errors_allowed:
            raise AgentTerminated(f"{self._errors_running} tool calls failed in a row; the last: {outcome.error}")
        return outcome

    @names_a_tool
    def run_tool(self, slug: str, tool_name: str | None, /, *, retry: bool | None = None, **arguments: Any) -> Any:
        if retry:
            return self.run_tool_with_retry(slug, tool_name, max_retries=2, **arguments)
        return self._counted(self._call(slug, tool_name, arguments))

    @names_a_tool
    def try_tool(self, slug: str, tool_name: str | None, /, **arguments: Any) -> Any:
        try:
            return self.run_tool(slug, tool_name, **arguments)
        except (NotAllowed, AgentLimitExceeded):
            return None

    @names_a_tool
    def run_tool_with_retry(
        self,
        slug: str,
        tool_name: str | None,
        /,
        *,
        max_retries: int = 3,
        backoff_base: float = 1.0,
        backoff_max: float = 15.0,
        **arguments: Any,
    ) -> Record:
        outcome = self._call(slug, tool_name, arguments)
        for attempt in range(max_retries):
            if outcome.success or outcome.mode_used.startswith(("policy_", "integrity_")) or not self.tools_remaining:
                break
            time.sleep(min(backoff_base * 2**attempt, backoff_max))
            outcome = self._call(slug, tool_name, arguments)
        return self._counted(outcome)

    @names_a_tool
    def run_tool_with_fallback(
        self, slug: str, tool_name: str | None, /, *, fallbacks: list[str] | None = None, **arguments: Any
    ) -> Record:
        outcome = self._call(slug, tool_name, arguments)
        for other in fallbacks or []:
            if not outcome.success and self.is_tool_available(other):
                outcome = self._call(other, tool_name, arguments)
        return self._counted(outcome)

    def _breaker(self, slug: str) -> str:
        failures = self._failures.get(slug, [])
        if len(failures) < FAILURES_TO_OPEN:
            return "closed"
        return "open" if time.monotonic() - failures[-1] < SECONDS_OPEN else "half_open"

    def is_tool_available(self, slug: str) -> bool:
        return slug in self.allowed_packages and self._breaker(slug) != "open"

    def tool_health(self, slug: str) -> dict[str, Any]:
        breaker = {
            "state": self._breaker(slug),
            "failure_count": len(self._failures.get(slug, [])),
            "failure_threshold": FAILURES_TO_OPEN,
            "cooldown": SECONDS_OPEN,
        }
        return {"slug": slug, "allowed": slug in self.allowed_packages, "circuit_breaker": breaker}

    def allowed_tool_context(self) -> Record:
        specs = self._ask("tools")
        return Record(allowed_packages=list(self.allowed_packages), tool_specs=specs, has_tools=bool(specs))

    def call_llm(self, messages: list[dict[str, Any]], *, tool_context: Record | None = None) -> Record:
        completion = self._ask("model", messages=messages, with_tools=bool(tool_context and tool_context.has_tools))
        self.llm_calls_made += 1
        return Record(completion)

    def call_llm_text(self, messages: list[dict[str, Any]], **options: Any) -> str:
        return str(self.call_llm(messages, **options).content)

    def run_llm_tool_loop(self, messages: list[dict[str, Any]], *, max_rounds: int = 8) -> Record:
        tools, messages = self.allowed_tool_context(), list(messages)
        reply = self.call_llm(messages, tool_context=tools)
        for _ in range(max_rounds):
            if not reply.tool_calls:
                break
            messages.append({"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls})
            for call in reply.tool_calls:
                answer = self._answer(call["function"], tools.tool_specs)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(answer)})
            reply = self.call_llm(messages, tool_context=tools)
        return reply

    def _answer(self, function: dict[str, Any], specs: list[dict[str, Any]]) -> Any:
        spec = next((spec for spec in specs if spec["name"] == function["name"]), None)
        try:
            arguments = json.loads(function["arguments"] or "{}")
        except ValueError:
            arguments = None
        if spec is None or not isinstance(arguments, dict):
            return {"error": "no such tool, or its arguments are not a JSON object"}
        outcome = self._counted(self._call(spec["slug"], spec["tool"], arguments))
        return outcome.result if outcome.success else {"error": outcome.error}
