"""`AgentNodeRuntime`: installed packages as a model's tools, under the names that `agentnode-sdk` gives them."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

from ._errors import Error
from ._link import Link, ask
from ._loops import LOOPS, code_of
from ._tools import Confirm, Consent, ToolCall
from ._waiting import finish

Json = dict[str, Any]
TRUST_LEVELS = ("unverified", "verified", "trusted", "curated")
MAX_RESULTS = 5
SYSTEM_PROMPT = """\
You can use AgentNode packages, each of which runs in a sealed container. Call agentnode_capabilities to see which \
are installed, and agentnode_run to use one. When a task needs a tool, call it; don't guess its result, or make up \
a package's name. If none fits, call agentnode_search, and tell the user what to install. Once you have what you \
need, answer in text."""


@dataclass
class ToolSpec:
    name: str
    description: str
    input_schema: Json


def _spec(name: str, description: str, required: str | None = None, **properties: tuple[str, str]) -> ToolSpec:
    described = {key: {"type": kind, "description": text} for key, (kind, text) in properties.items()}
    schema = {"type": "object", "properties": described, "required": [required] if required else []}
    return ToolSpec(f"agentnode_{name}", description, schema)


SLUG = ("string", "The package's name.")
SPECS = [
    _spec("capabilities", "Lists the installed packages and their tools."),
    _spec("search", "Looks for packages in the registry.", "query", query=("string", "What a package should do.")),
    _spec("install", "Checks that a package is ready to run. Only the user can add one.", "slug", slug=SLUG),
    _spec(
        "run",
        "Runs a tool of an installed package, and gives its result.",
        "slug",
        slug=SLUG,
        tool_name=("string", "Which tool, if the package has several."),
        arguments=("object", "The tool's arguments, by name."),
    ),
    _spec(
        "acquire",
        "Finds an installed package for a need.",
        "capability",
        capability=("string", "What a package should do."),
    ),
]


def _success(result: Json) -> Json:
    return {"success": True, "result": result}


def _failure(code: str, message: str, **more: object) -> Json:
    return {"success": False, "error": {"code": code, "message": message}, **more}


def _ask(name: str, **order: object) -> Any:
    with Link({}) as link:
        return finish(ask(link, {"packages": {name: order}}))


def _installed() -> dict[str, Json]:
    return {package["slug"]: package for package in _ask("list")}


def _only_the_user_installs(slug: str) -> Json:
    message = f"{slug} is not installed, and only the user can add it, with `agentnode install {slug}`"
    return _failure("runtime_install_disabled", message)


class AgentNodeRuntime:
    """`client`, if it is given, does the searching. With `share_files`, a file that the model names is copied in,
    as it is for a string that is given to `run_tool`."""

    def __init__(
        self,
        client: Any | None = None,
        *,
        api_key: str | None = None,
        minimum_trust_level: str = "verified",
        confirmation_callback: Confirm | None = None,
        mcp_consent_callback: Consent | None = None,
        share_files: bool = False,
    ) -> None:
        if minimum_trust_level not in TRUST_LEVELS:
            raise ValueError(f"there is no trust level {minimum_trust_level!r}; use one of {TRUST_LEVELS}")
        self._client = client
        self._variables = {"AGENTNODE_API_KEY": api_key} if api_key else {}
        self._least_trust = minimum_trust_level
        self._confirm = confirmation_callback
        self._consent = mcp_consent_callback
        self._shares_files = share_files

    def tool_specs(self) -> list[ToolSpec]:
        return deepcopy(SPECS)

    def as_generic_tools(self) -> list[Json]:
        return [asdict(spec) for spec in SPECS]

    def as_anthropic_tools(self) -> list[Json]:
        return self.as_generic_tools()

    def as_openai_tools(self) -> list[Json]:
        return [
            {
                "type": "function",
                "function": {"name": spec.name, "description": spec.description, "parameters": spec.input_schema},
            }
            for spec in self.tool_specs()
        ]

    def as_gemini_tools(self) -> list[Any]:
        """It needs `google-genai`."""
        from google.genai.types import FunctionDeclaration, Tool

        declared = [
            FunctionDeclaration(name=spec.name, description=spec.description, parameters_json_schema=spec.input_schema)
            for spec in self.tool_specs()
        ]
        return [Tool(function_declarations=declared)]

    def system_prompt(self) -> str:
        return SYSTEM_PROMPT

    def tool_bundle(self) -> Json:
        return {"tools": self.as_generic_tools(), "system_prompt": self.system_prompt()}

    def handle(self, tool_name: str, arguments: Json | None = None) -> Json:
        """Answers one of a model's tool calls. A failure is returned, for the model to read."""
        handlers: list[Callable[[Json], Json]] = [
            self._capabilities,
            self._search,
            self._install,
            self._run,
            self._acquire,
        ]
        if not isinstance(arguments, dict | None):
            return _failure("invalid_arguments", "the arguments must be a JSON object")
        arguments = arguments or {}
        for spec, handler in zip(SPECS, handlers, strict=True):
            if spec.name != str(tool_name).strip():
                continue
            for name in spec.input_schema["required"]:
                if not arguments.get(name) or not isinstance(arguments[name], str):
                    return _failure("missing_parameter", f"`{name}` is needed, as a string")
            try:
                return handler(arguments)
            except Exception as error:  # noqa: BLE001
                return _failure(error.code if isinstance(error, Error) else "internal_error", str(error))
        return _failure("unknown_tool", f"there is no tool {tool_name!r}; use one of {[spec.name for spec in SPECS]}")

    def run(
        self,
        *,
        provider: str,
        client: Any,
        messages: list[Json],
        model: str = "",
        max_tool_rounds: int = 8,
        inject_system_prompt: bool = True,
    ) -> Any:
        """Calls the model, and the tools that it asks for, until it answers. A failure is returned as a dict.

        For `openai` it gives the last message, and for `anthropic` and `gemini` the last response.
        """
        if provider not in LOOPS:
            return _failure("unknown_provider", f"there is no provider {provider!r}; use one of {list(LOOPS)}")
        if not model:
            return _failure("model_not_found", "name a model")
        system = [message["content"] for message in messages if message.get("role") == "system"]
        if inject_system_prompt:
            system.append(self.system_prompt())
        conversation = [message for message in messages if message.get("role") != "system"]
        try:
            return LOOPS[provider](self, client, model, "\n\n".join(system), conversation, max(max_tool_rounds, 1))
        except Exception as error:  # noqa: BLE001
            return _failure(code_of(error), str(error))

    def _capabilities(self, _: Json) -> Json:
        shown = ("slug", "version", "trust_level", "tools", "capability_ids", "tool_specs")
        packages = [{name: package[name] or [] for name in shown} for package in _installed().values()]
        return _success({"installed_count": len(packages), "packages": packages, "hint": "Use agentnode_run."})

    def _find(self, query: str) -> tuple[int, list[Json]]:
        if self._client is not None:
            found = self._client.search(query=query, per_page=MAX_RESULTS)
            return found.total, [vars(hit) for hit in found.hits[:MAX_RESULTS]]
        with Link(self._variables) as link:
            found = finish(ask(link, {"packages": {"search": {"query": query}}}))
        return found["total"], found["hits"][:MAX_RESULTS]

    def _search(self, arguments: Json) -> Json:
        total, hits = self._find(arguments["query"])
        names = {"version": "latest_version", "downloads": "download_count", "capabilities": "capability_ids"}
        shown = ("slug", "name", "summary", "trust_level", *names)
        results = [{name: hit.get(names.get(name, name)) for name in shown} for hit in hits]
        return _success({"total": total, "results": results, "next_action": None, "hint": "Only the user can install."})

    def _is_trusted(self, package: Json) -> bool:
        return TRUST_LEVELS.index(package["trust_level"]) >= TRUST_LEVELS.index(self._least_trust)

    def _install(self, arguments: Json) -> Json:
        slug = arguments["slug"]
        package = _installed().get(slug)
        if package is None or not package["built"]:
            return _only_the_user_installs(slug)
        if not self._is_trusted(package):
            return _failure("trust_blocked", f"{slug} is {package['trust_level']}, and not {self._least_trust}")
        known = {name: package[name] for name in ("slug", "version", "trust_level")}
        return _success({**known, "already_installed": True, "available_tools": package["tools"], "message": "Ready."})

    def _acquire(self, arguments: Json) -> Json:
        need = arguments["capability"]
        usable = {slug: one for slug, one in _installed().items() if one["built"] and self._is_trusted(one)}
        slugs = [slug for slug, one in usable.items() if need in (slug, *(one["capability_ids"] or []))]
        slugs = slugs or [hit["slug"] for hit in self._find(need)[1]]
        for slug in slugs:
            if slug in usable:
                selected = {name: usable[slug][name] for name in ("slug", "version", "trust_level")}
                return _success({"selected": {**selected, "name": slug}, "alternatives_count": len(slugs) - 1})
        return _only_the_user_installs(slugs[0]) if slugs else _failure("acquire_failed", "no package was found")

    def _run(self, arguments: Json) -> Json:
        slug, tool = arguments["slug"], arguments.get("tool_name") or None
        # Some models put the tool's arguments beside its name.
        beside = {name: value for name, value in arguments.items() if name not in ("slug", "tool_name", "arguments")}
        given = arguments.get("arguments") or beside
        if not isinstance(given, dict):
            return _failure("invalid_arguments", "`arguments` must be a JSON object")
        package = _installed().get(slug)
        if package is None:
            return _failure("not_installed", f"{slug} is not installed")
        if tool is None and len(package["tools"]) > 1 and package["package_type"] != "agent":
            return _failure("tool_name_required", f"{slug} has several tools", available_tools=package["tools"])
        # The arguments stay apart from the options, so the model can't choose the mode.
        call = ToolCall(slug, tool, given, confirm=self._confirm, consent=self._consent, least_trust=self._least_trust)
        call.strings_name_files = self._shares_files
        done = finish(call.run())
        if done.success:
            return _success({"output": done.result, "duration_ms": done.duration_ms, "action": "present_to_user"})
        return _failure(done.mode_used if done.mode_used.startswith("policy_") else "run_failed", done.error or "")
