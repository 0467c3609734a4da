"""Uses the providers' official SDKs as their users do. It runs in a turn; its argument names a function."""

from __future__ import annotations

import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any

import anthropic
import openai
from google import genai
from openai.lib.responses_tool_runner import RegisteredFunction, ResponsesToolRunner

commands: list[str] = []


def bash(command: str) -> str:
    """Runs a command."""
    commands.append(command)
    return "done"


def agent_loops() -> dict[str, Any]:
    """Each SDK's own loop over tools, with its defaults, plain and streamed."""
    claude = anthropic.Anthropic()
    gpt = openai.OpenAI()
    gemini = genai.Client()
    schema = {"type": "object", "properties": {"command": {"type": "string"}}}
    tool = {"type": "function", "name": "bash", "parameters": schema, "strict": False}
    function = RegisteredFunction(tool, lambda arguments: bash(**arguments))
    said = []
    for stream in (False, True):
        runner = claude.beta.messages.tool_runner(
            model="claude-sonnet-5-6",
            max_tokens=1000,
            tools=[anthropic.beta_tool(bash)],
            messages=[{"role": "user", "content": "go"}],
            stream=stream,
        )
        said.append(runner.until_done().content[0].text)

        request = {"model": "gpt-6.3-astra", "input": "go"}
        said.append(ResponsesToolRunner(functions=[function]).run(gpt, request, stream=stream).output_text)

        chat = gemini.chats.create(model="gemini-3.8-flash", config={"tools": [bash]})
        replies = chat.send_message_stream("go") if stream else [chat.send_message("go")]
        said.append("".join(reply.text or "" for reply in replies))
    return {"said": said, "commands": commands}


def long_reply() -> list[str]:
    gemini = genai.Client()
    request = {"model": "gemini-3.8-flash", "contents": "go"}
    whole = gemini.models.generate_content(**request).text
    return [whole, "".join(part.text or "" for part in gemini.models.generate_content_stream(**request))]


def is_unknown(url: str, field: str) -> bool:
    body = json.dumps({"model": "m", field: []}).encode()
    try:
        urllib.request.urlopen(url, body).close()
    except urllib.error.HTTPError as error:
        return f"doesn't know the field `{field}`" in error.read().decode()
    return False


def unknown_fields() -> list[str]:
    """The fields that an SDK can send, and that the broker doesn't know."""
    from anthropic.types.beta.message_create_params import MessageCreateParamsBase
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.responses.input_token_count_params import InputTokenCountParams
    from openai.types.responses.response_compact_params import ResponseCompactParams
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    gpt = os.environ["OPENAI_BASE_URL"]
    routes = [
        (os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", MessageCreateParamsBase),
        (f"{gpt}/chat/completions", CompletionCreateParamsBase),
        (f"{gpt}/responses", ResponseCreateParamsBase),
        (f"{gpt}/responses/compact", ResponseCompactParams),
        (f"{gpt}/responses/input_tokens", InputTokenCountParams),
    ]
    sent_as_headers = {"betas", "user_profile_id", "workspace_id"}
    fields = [(url, field) for url, kind in routes for field in kind.__annotations__ if field not in sent_as_headers]
    return [field for url, field in fields if is_unknown(url, field)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
