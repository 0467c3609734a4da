"""Rewrites policies/prices.toml. Run it through prices.sh, which fetches the two price lists.

litellm's figures come first, since it has the limits and tiers too. genai-prices fills its gaps. A model that
neither lists any more keeps its last price. Exits 1 if a model that we choose by default is about to be retired.
"""

from __future__ import annotations

import json
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from genai_prices.data import providers as genai_providers

Entry = dict[str, Any]

POLICIES = Path(__file__).parent.parent / "policies"
NOW = datetime.now(UTC)
NOTICE = timedelta(days=60)
# Our name for each provider, by litellm's.
PROVIDERS = {name: name for name in ("anthropic", "openai", "gemini", "deepseek", "mistral", "openrouter")}
PROVIDERS["dashscope"] = "qwen"
# Google's older embedding models, which only Vertex has.
VERTEX_EMBEDDINGS = re.compile(r"text-(multilingual-)?embedding-\d+")
# These are billed by more than tokens of text, so a cap would not hold.
NOT_BY_TOKENS = re.compile(r"^ft:|audio|tts|search|realtime|omni|lyria|image|container|decisions")
OPENROUTER_MODELS = re.compile(r"(anthropic|openai|google|deepseek)/[\w.-]+")
# Our key, then litellm's and genai-prices'. Of several keys, the dearest counts.
RATES = {
    "input": (["input_cost_per_token"], "input_mtok"),
    "output": (["output_cost_per_token", "output_cost_per_reasoning_token"], "output_mtok"),
    "cache_read": (["cache_read_input_token_cost"], "cache_read_mtok"),
    "cache_write": (["cache_creation_input_token_cost"], "cache_write_mtok"),
    "cache_write_long": (
        ["cache_creation_input_token_cost_above_1hr", "cache_creation_input_token_cost_above_12hr"],
        "cache_write_1h_mtok",
    ),
}
HEADER = """\
# Prices in USD per million tokens, as of {today}. scripts/prices.sh writes this file from the price lists in
# litellm {litellm} and genai-prices {genai}. They were not checked against a bill.
# `llm.prices` in config.json overrides them.
#
# cache_write_long  a cache entry that is kept for an hour or more
# long              the prices of a call whose input is above so many tokens
# tiers             what a service tier multiplies the prices by
"""


def litellm_rates(listed: Entry, suffix: str = "") -> Entry:
    rates = {}
    for ours, (keys, _) in RATES.items():
        if found := [listed[key + suffix] for key in keys if listed.get(key + suffix)]:
            rates[ours] = max(found) * 1e6
    return rates


def from_litellm(listed: Entry) -> Entry:
    steps = listed.get("tiered_pricing") or []
    price = litellm_rates(steps[0] if steps else listed)
    if listed["mode"] == "embedding":
        # Its limit is on each text, and a call may have many, so that is no bound.
        return {"input": price["input"], "output": 0} if "input" in price else {}
    for ours, theirs in (("max_input", "max_input_tokens"), ("max_output", "max_output_tokens")):
        if listed.get(theirs):
            price[ours] = int(listed[theirs])
    if len(steps) > 1:
        price["long"] = {"above": int(steps[0]["range"][1]), **litellm_rates(steps[-1])}
    for key in listed:
        if above := re.fullmatch(r"input_cost_per_token(_above_(\d+)k_tokens)", key):
            price["long"] = {"above": int(above[2]) * 1000, **litellm_rates(listed, above[1])}
    tiers = {}
    for tier in ("flex", "priority", "ultrafast"):
        factors = [rate / price[key] for key, rate in litellm_rates(listed, f"_{tier}").items() if key in price]
        if factors:
            tiers[tier] = max(factors)
    if fast := listed.get("provider_specific_entry", {}).get("fast", tiers.get("priority")):
        tiers["fast"] = fast
    return price | ({"tiers": tiers} if tiers else {})


def from_genai(model: Any) -> Entry:
    listed = model.get_prices(NOW)
    price: Entry = {}
    long: Entry = {}
    for ours, (_, theirs) in RATES.items():
        if rate := getattr(listed, theirs, None):
            steps = getattr(rate, "tiers", [])
            price[ours] = float(rate.base if steps else rate)
            long[ours] = float(steps[-1].price) if steps else price[ours]
            if steps:
                long = {"above": steps[0].start} | long
    return price | {"max_input": model.context_window} | ({"long": long} if "above" in long else {})


def listed_by_litellm(prices: Entry) -> Iterator[tuple[tuple[str, str], Entry]]:
    for name, listed in prices.items():
        provider = listed.get("litellm_provider")
        if provider in PROVIDERS and listed.get("mode") in ("chat", "responses", "embedding"):
            yield (PROVIDERS[provider], name.removeprefix(f"{provider}/")), listed
        elif provider == "vertex_ai-embedding-models" and VERTEX_EMBEDDINGS.fullmatch(name):
            yield ("gemini", name), listed


def listed_by_genai() -> Iterator[tuple[tuple[str, str], Entry]]:
    # Its list for Google is mostly of another service's models.
    for provider in (provider for provider in genai_providers if provider.id in PROVIDERS):
        for model in provider.models:
            if provider.id == "openrouter" and not OPENROUTER_MODELS.fullmatch(model.id):
                continue
            price = from_genai(model)
            # Entries without these are of models long gone.
            if not model.deprecated and model.context_window and "cache_read" in price:
                yield (provider.id, model.id), price


def is_whole(price: Entry) -> bool:
    return "input" in price and "output" in price and ("long" not in price or is_whole(price["long"]))


def inline(value: Entry | float) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {inline(inner)}" for key, inner in value.items()) + " }"
    return f"{value:.6f}".rstrip("0").rstrip(".")


def read(path: Path) -> Entry:
    return tomllib.loads(path.read_text())


def default_models() -> list[tuple[str, str]]:
    of_providers = [(name, entry["default_model"]) for name, entry in read(POLICIES / "providers.toml").items()]
    agents = [read(path) for path in sorted(POLICIES.glob("agents/*.toml"))]
    return of_providers + [(agent["provider"], agent["model"]) for agent in agents]


def main() -> int:
    wheel = Path(sys.argv[1])
    with zipfile.ZipFile(wheel) as archive:
        litellm = dict(
            listed_by_litellm(json.loads(archive.read("litellm/model_prices_and_context_window_backup.json")))
        )
    table = read(POLICIES / "prices.toml")
    for (provider, model), price in [*listed_by_genai(), *((key, from_litellm(it)) for key, it in litellm.items())]:
        if is_whole(price) and not NOT_BY_TOKENS.search(model):
            table.setdefault(provider, {})[model] = price

    lines = [HEADER.format(today=NOW.date(), litellm=wheel.name.split("-")[1], genai=version("genai-prices"))]
    for provider, models in table.items():
        lines += [f"[{provider}]", *(f"{json.dumps(name)} = {inline(models[name])}" for name in sorted(models)), ""]
    (POLICIES / "prices.toml").write_text("\n".join(lines))

    status = 0
    for provider, model in default_models():
        retired = litellm.get((provider, model), {}).get("deprecation_date")
        if retired and retired < (NOW + NOTICE).date().isoformat():
            print(f"{model} is a default, and {provider} retires it on {retired}: choose another", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
