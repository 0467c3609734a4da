"""A model's tool loop, for each provider's own client."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._runtime import AgentNodeRuntime

MAX_TOKENS = 4096
CODES = {401: "authentication_error", 403: "authentication_error", 404: "model_not_found", 429: "rate_limit_error"}


def code_of(error: Exception) -> str:
    """The SDK's name for a provider's error."""
    if "Timeout" in type(error).__name__:
        return "timeout_error"
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return CODES.get(status, "loop_error") if isinstance(status, int) else "loop_error"


def openai(runtime: AgentNodeRuntime, client: Any, model: str, system: str, messages: list[Any], rounds: int) -> Any:
    if system:
        messages.insert(0, {"role": "system", "content": system})
    for left in reversed(range(rounds + 1)):
        reply = client.chat.completions.create(model=model, messages=messages, tools=runtime.as_openai_tools())
        message = reply.choices[0].message
        if not message.tool_calls or not left:
            break
        messages.append(message)
        for call in message.tool_calls:
            try:
                arguments = json.loads(call.function.arguments or "{}")
            except ValueError:
                arguments = call.function.arguments
            result = runtime.handle(call.function.name, arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return message


def anthropic(runtime: AgentNodeRuntime, client: Any, model: str, system: str, messages: list[Any], rounds: int) -> Any:
    settings = {"model": model, "max_tokens": MAX_TOKENS, "tools": runtime.as_anthropic_tools()}
    if system:
        settings["system"] = system
    for left in reversed(range(rounds + 1)):
        response = client.messages.create(messages=messages, **settings)
        calls = [block for block in response.content if block.type == "tool_use"]
        if not calls or not left:
            break
        results = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": json.dumps(runtime.handle(call.name, call.input)),
            }
            for call in calls
        ]
        messages += [{"role": "assistant", "content": response.content}, {"role": "user", "content": results}]
    return response


def gemini(runtime: AgentNodeRuntime, client: Any, model: str, system: str, messages: list[Any], rounds: int) -> Any:
    config = {"tools": runtime.as_gemini_tools(), "system_instruction": system or None}
    contents = [
        {"role": "user" if one.get("role", "user") == "user" else "model", "parts": [{"text": one["content"]}]}
        for one in messages
    ]
    for left in reversed(range(rounds + 1)):
        response = client.models.generate_content(model=model, contents=contents, config=config)
        if not response.function_calls or not left:
            break
        results = [
            {"function_response": {"id": call.id, "name": call.name, "response": runtime.handle(call.name, call.args)}}
            for call in response.function_calls
        ]
        contents += [response.candidates[0].content, {"role": "user", "parts": results}]
    return response


LOOPS = {"openai": openai, "anthropic": anthropic, "gemini": gemini}
