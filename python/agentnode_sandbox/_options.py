"""The options of `agentnode run`, as keywords."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

StrPath = str | os.PathLike[str]
OneOrMore = str | Sequence[str]
Seconds = float | str
"""A number of seconds, or as on the command line: `"90s"`, `"2h"`, `"none"`."""


class Options(TypedDict, total=False):
    """Each is the option of that name. `None` is the same as leaving one out."""

    policy: StrPath | None
    image: str | None
    runtime: str | None
    env: Mapping[str, str] | Sequence[str] | None
    session: str | None
    from_: str | None
    record: bool | None
    id: str | None
    receipt: StrPath | None

    workspace: StrPath | None
    no_workspace: bool | None
    workdir: str | None
    ref: OneOrMore | None
    history: int | str | None
    include: OneOrMore | None
    exclude: OneOrMore | None
    file: OneOrMore | Mapping[Any, str] | None
    output: OneOrMore | Mapping[str, Any] | None
    share: OneOrMore | None
    apply: bool | None
    apply_sensitive: bool | None
    patch: StrPath | None

    allow: OneOrMore | None
    ask: OneOrMore | None
    deny: OneOrMore | None
    resolve: OneOrMore | Mapping[str, str] | None
    publish: int | str | Sequence[int | str] | None
    secret: OneOrMore | Mapping[str, str] | None

    agent: str | None
    provider: OneOrMore | None
    model: OneOrMore | None
    tools: OneOrMore | None
    budget: float | str | None
    connector: OneOrMore | Mapping[str, str] | None
    hand_off: OneOrMore | None

    timeout: Seconds | None
    memory: str | None
    cpus: float | None
    pids: int | None
    disk: str | None
    waive: OneOrMore | None

    engine: str | None
    state_dir: StrPath | None
    """In place of `AGENTNODE_CONFIG`."""
    keys: Mapping[str, str] | None
    """Providers' keys, by provider. They stay on the host, and the turn then uses no other."""


def as_time(limit: Seconds) -> str:
    return limit if isinstance(limit, str) else f"{limit * 1000:.3f}ms"


def as_words(options: Options) -> list[str]:
    words = []
    for name, value in options.items():
        if name not in Options.__annotations__:
            close = difflib.get_close_matches(name, Options.__annotations__, 1)
            raise TypeError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        option = "--" + name.rstrip("_").replace("_", "-")
        if name == "record" and value is False:
            words.append("--no-record")
        elif value is True:
            words.append(option)
        elif value is not None and value is not False and name not in ("engine", "state_dir", "keys"):
            words += [f"{option}={one}" for one in _values_of(name, value)]
    return words


def _values_of(name: str, value: Any) -> list[str]:
    if name == "timeout":
        return [as_time(value)]
    if isinstance(value, Mapping):
        between = ":" if name in ("file", "output") else "="
        return [f"{_text(key)}{between}{_text(one)}" for key, one in value.items()]
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_text(one) for one in value] or ([""] if name == "tools" else [])
    if name == "policy" and isinstance(value, os.PathLike):
        # A name with no `/` would be that of a saved policy.
        return [os.path.abspath(value)]
    return [_text(value)]


def _text(value: Any) -> str:
    return str(value) if isinstance(value, (int, float)) else os.fsdecode(value)


def variables_of(options: Options) -> dict[str, str]:
    """Those that the link takes in place of options."""
    variables = {}
    if engine := options.get("engine"):
        variables["AGENTNODE_ENGINE"] = engine
    if state_dir := options.get("state_dir"):
        variables["AGENTNODE_CONFIG"] = os.path.abspath(state_dir)
    return variables


def as_argv(command: str | Sequence[StrPath]) -> list[str]:
    return ["sh", "-c", command] if isinstance(command, str) else [os.fsdecode(word) for word in command]
