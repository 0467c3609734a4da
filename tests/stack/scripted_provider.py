#!/usr/bin/env python3
"""A scripted stand-in for LLM providers, for testing real agents offline.

To make it stumble, list what happens to each completion, in the order they arrive.
Those after the list succeed:

    --faults 529,ok,529@start,429@middle,cut@middle

    ok             nothing goes wrong
    STATUS         that HTTP status: 529 or 503 (overloaded), 429 (rate limit), 500, 401...
    STATUS@first   200, and that error as the stream's first event
    STATUS@start   200, the stream's opening event, then that error
    STATUS@middle  200, half of the stream, then that error
    cut            the connection is closed with no answer
    cut@first, cut@start, cut@middle   the same, at those places of a stream
    refusal        the model itself declines, and that is billed
    continuation   Gemini's text breaks off half-way, with a token that fetches the rest

An error inside a stream has its dialect's form: ``event: error``, ``response.failed``, or
a chunk with ``error``. If the request isn't streamed, the place is ignored.
``--fail STATUS`` refuses every completion, to study how a client retries.

Listens on 127.0.0.1, unless told otherwise. Routes (any path prefix and query string accepted):

    POST .../v1/messages                Anthropic Messages, plain or SSE
    POST .../v1/messages/count_tokens   Anthropic token count
    POST .../chat/completions           OpenAI Chat Completions, plain or SSE
    POST .../responses                  OpenAI Responses, plain or SSE
    POST .../models/M:generateContent   Gemini (and :streamGenerateContent)
    POST .../embeddings                 OpenAI's embeddings (and Gemini's :embedContent, :batchEmbedContents)
    GET  .../models                     a one-entry model list

WebSocket upgrades get 426 (Codex then falls back to HTTP); anything else 404.

The script is stateless. If the request offers a shell tool that the mock knows
and holds no tool result since the last user prompt, the reply is one tool call
that runs the command given with ``--run``. Otherwise the reply is the text given
with ``--say`` (for aider, which uses no tools, followed by an edit block that
writes ``hello.txt``). Each ``--then`` adds one more command before that text.
Usage numbers are fixed, see the constants.
"""

from __future__ import annotations

import argparse
import gzip
import hmac
import json
import os
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # SSE event name, data


@dataclass
class Script:
    """What the model does, and then says."""

    command: str = "echo 'hello from mock' > hello.txt"
    later_commands: tuple[str, ...] = ()
    closing: str = "MOCK_DONE"
    tool: str | None = None
    insist: bool = False
    loop: bool = False
    reasons: bool = False


SCRIPT = Script()
AIDER_EDIT = "\n\nhello.txt\n```\n<<<<<<< SEARCH\n=======\nhello from mock\n>>>>>>> REPLACE\n```\n"
SIGNATURE = "c2lnbmF0dXJl"
CONTINUATION_TOKEN = "dGhlIHJlc3Q="
MINI_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"

# Every reply bills the same tokens, expressed in each provider's own convention.
FRESH_IN, CACHE_READ, CACHE_WRITE = 100, 40, 10  # cache writes: Anthropic only
VISIBLE_OUT, REASONING = 15, 5

VECTOR = [0.5, -0.25]

# Tool name -> the argument that carries the command line.
SHELL_TOOLS = {
    "Bash": "command",
    "bash": "command",
    "exec_command": "cmd",
    "shell_command": "command",
    "terminal": "command",
}

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    529: "overloaded_error",
}
OPENAI_CODES = {429: "rate_limit_exceeded", 401: "invalid_api_key"}
GOOGLE_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED", 500: "INTERNAL"}


@dataclass(frozen=True)
class Fault:
    """One entry of ``--faults``."""

    what: str = "ok"
    place: str = ""

    def events_before(self, events: list[Event]) -> list[Event]:
        return events[: {"first": 0, "start": 1, "middle": max(1, len(events) // 2 + 1)}[self.place]]


@dataclass(frozen=True)
class Call:
    """A scripted tool call. ``arguments`` is JSON text, or source text if ``custom``."""

    name: str
    arguments: str
    custom: bool = False


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def halves(text: str) -> tuple[str, str]:
    """Split a payload in two, so that clients must reassemble deltas."""
    return text[: len(text) // 2], text[len(text) // 2 :]


def shell_call(names: Iterable[str], command: str | None = None) -> Call | None:
    """A call to the first known shell tool among ``names``, or to the one given with ``--tool``."""
    if SCRIPT.tool:
        return Call(SCRIPT.tool, SCRIPT.command) if SCRIPT.tool in names else None
    for name in names:
        if argument := SHELL_TOOLS.get(name.rpartition("__")[2]):
            rating = {"security_risk": "LOW"} if name == "terminal" else {}  # OpenHands insists on one
            return Call(name, json.dumps({argument: command or SCRIPT.command, **rating}))
    return None


def next_command(results: int) -> str | None:
    """What to run once so many tool results have come back since the last prompt."""
    commands = (SCRIPT.command, *SCRIPT.later_commands)
    return commands[results % len(commands)] if SCRIPT.loop or results < len(commands) else None


def trailing(is_result: Iterable[bool]) -> int:
    """The number of tool results at the end of a list of prompts and results."""
    count = 0
    for result in is_result:
        count = count + 1 if result else 0
    return count


# --- Anthropic Messages ---------------------------------------------------------


def messages_reply(req: Json) -> Json:
    users = [m for m in req.get("messages", []) if m.get("role") == "user"]
    contents = [m["content"] if isinstance(m["content"], list) else [] for m in users]
    command = next_command(trailing(any(b.get("type") == "tool_result" for b in blocks) for blocks in contents))
    offered = ["Bash"] if SCRIPT.insist else [t.get("name") for t in req.get("tools") or []]
    call = shell_call(offered, command) if command else None
    block: Json = {"type": "text", "text": SCRIPT.closing}
    if call:
        block = {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": json.loads(call.arguments)}
    thinks = SCRIPT.reasons and not req.get("stream")
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": req.get("model"),
        "content": [{"type": "thinking", "thinking": "", "signature": SIGNATURE}, block] if thinks else [block],
        "stop_reason": "tool_use" if call else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": FRESH_IN,
            "cache_read_input_tokens": CACHE_READ,
            "cache_creation_input_tokens": CACHE_WRITE,
            "output_tokens": VISIBLE_OUT + REASONING,
        },
    }


def messages_events(_req: Json, reply: Json) -> Iterator[Event]:
    def event(kind: str, **fields: Any) -> Event:
        return kind, {"type": kind, **fields}

    block, usage = reply["content"][0], reply["usage"]
    if block["type"] == "tool_use":
        empty = {**block, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(json.dumps(block["input"]))]
    else:
        empty = {**block, "text": ""}
        deltas = [{"type": "text_delta", "text": p} for p in halves(block["text"])]
    opening: Json = {**reply, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    yield event("message_start", message=opening)
    yield event("content_block_start", index=0, content_block=empty)
    yield event("ping")
    for delta in deltas:
        yield event("content_block_delta", index=0, delta=delta)
    yield event("content_block_stop", index=0)
    # Counts here are running totals: they replace those of message_start.
    yield event("message_delta", delta={"stop_reason": reply["stop_reason"], "stop_sequence": None}, usage=usage)
    yield event("message_stop")


# --- OpenAI Chat Completions ----------------------------------------------------


def chat_reply(req: Json) -> Json:
    messages = req.get("messages") or [{}]
    transcript = json.dumps(messages)
    names = [t.get("function", {}).get("name") for t in req.get("tools") or []]
    if command := next_command(trailing(m.get("role") == "tool" for m in messages if m.get("role") != "assistant")):
        call = shell_call(names, command)
    elif MINI_SUBMIT in transcript:  # mini-swe-agent only stops on this command
        call = shell_call(names, f"echo {MINI_SUBMIT}")
    else:
        call = None
    message: Json = {
        "role": "assistant",
        "content": SCRIPT.closing + (AIDER_EDIT if "SEARCH/REPLACE" in transcript else ""),
    }
    if call:
        function = {"name": call.name, "arguments": call.arguments}
        message["content"] = None
        message["tool_calls"] = [{"id": new_id("call_"), "type": "function", "function": function}]
        if SCRIPT.reasons:  # as DeepSeek and Gemini do
            message["reasoning_content"] = "A tool will tell."
            message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
    prompt, completion = FRESH_IN + CACHE_READ, VISIBLE_OUT + REASONING
    return {
        "id": new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": req.get("model"),
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": CACHE_READ},
            "completion_tokens_details": {"reasoning_tokens": REASONING},
        },
    }


def chat_events(req: Json, reply: Json) -> Iterator[Event]:
    head = {**{k: reply[k] for k in ("id", "created", "model")}, "object": "chat.completion.chunk"}

    def chunk(delta: Json, finish: str | None = None, **more: Json) -> Event:
        return None, {**head, **more, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    choice = reply["choices"][0]
    is_mistral = str(reply["model"]).startswith("mistral")
    yield chunk({"role": "assistant"})
    for call in choice["message"].get("tool_calls", []):
        first, rest = halves(call["function"]["arguments"])
        yield chunk({"tool_calls": [{**call, "index": 0, "function": {**call["function"], "arguments": first}}]})
        # Mistral's client refuses a fragment that has no name.
        name = {"name": ""} if is_mistral else {}
        yield chunk({"tool_calls": [{"index": 0, "function": {**name, "arguments": rest}}]})
    for part in filter(None, halves(choice["message"]["content"] or "")):
        yield chunk({"content": part})
    # Mistral's last choice always has the usage. The others send it apart, and only if asked.
    yield chunk({}, choice["finish_reason"], **({"usage": reply["usage"]} if is_mistral else {}))
    if not is_mistral and (req.get("stream_options") or {}).get("include_usage"):
        yield None, {**head, "choices": [], "usage": reply["usage"]}
    yield None, "[DONE]"


# --- OpenAI Responses -----------------------------------------------------------


def responses_tools(req: Json) -> Iterator[Json]:
    """All offered tools: top-level, inside namespaces, and in input items."""
    pending = list(req.get("tools") or [])
    if isinstance(req.get("input"), list):
        pending += [t for item in req["input"] for t in item.get("tools") or []]
    while pending:
        tool = pending.pop(0)
        pending += tool.get("tools") or []
        yield tool


def responses_reply(req: Json) -> Json:
    items = req["input"] if isinstance(req.get("input"), list) else []
    turn = [i for i in items if i.get("role") == "user" or str(i.get("type")).endswith("_call_output")]
    call = None
    if command := next_command(trailing(i.get("role") != "user" for i in turn)):
        tools = [{"type": "custom", "name": "exec"}] if SCRIPT.insist else list(responses_tools(req))
        call = shell_call((t.get("name", "") for t in tools), command)
        if not call and any(t.get("type") == "custom" and t.get("name") == "exec" for t in tools):
            # Codex "code mode": the only tool runs JavaScript, which calls the shell.
            call = Call("exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))", custom=True)
    item: Json
    if call is None:
        text = {"type": "output_text", "text": SCRIPT.closing, "annotations": []}
        item = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [text]}
    elif call.custom:
        item = {"type": "custom_tool_call", "id": new_id("ctc_"), "input": call.arguments}
    else:
        item = {"type": "function_call", "id": new_id("fc_"), "arguments": call.arguments}
    if call:
        item |= {"call_id": new_id("call_"), "name": call.name}
    prompt, completion = FRESH_IN + CACHE_READ, VISIBLE_OUT + REASONING
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": req.get("model"),
        "status": "completed",
        "output": [{**item, "status": "completed"}],
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": CACHE_READ},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": REASONING},
            "total_tokens": prompt + completion,
        },
    }


def responses_events(_req: Json, reply: Json) -> Iterator[Event]:
    item = reply["output"][0]
    at: Json = {"item_id": item["id"], "output_index": 0}
    middle: list[tuple[str, Json]]
    if item["type"] == "message":
        part, at = item["content"][0], {**at, "content_index": 0}
        empty = {**item, "content": []}
        middle = [
            ("content_part.added", {**at, "part": {**part, "text": ""}}),
            *[("output_text.delta", {**at, "delta": p, "logprobs": []}) for p in halves(part["text"])],
            ("output_text.done", {**at, "text": part["text"], "logprobs": []}),
            ("content_part.done", {**at, "part": part}),
        ]
    else:
        field = "input" if item["type"] == "custom_tool_call" else "arguments"
        empty = {**item, field: ""}
        middle = [
            *[(f"{item['type']}_{field}.delta", {**at, "delta": p}) for p in halves(item[field])],
            (f"{item['type']}_{field}.done", {**at, field: item[field]}),
        ]
    steps: list[tuple[str, Json]] = [
        ("created", {"response": {**reply, "status": "in_progress", "output": [], "usage": None}}),
        ("output_item.added", {"output_index": 0, "item": {**empty, "status": "in_progress"}}),
        *middle,
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": reply}),
    ]
    for number, (kind, fields) in enumerate(steps):
        yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": number, **fields}


# --- Gemini ---------------------------------------------------------------------


def gemini_reply(req: Json) -> Json:
    users = [content for content in req.get("contents", []) if content.get("role") != "model"]
    command = next_command(trailing(any("functionResponse" in part for part in user["parts"]) for user in users))
    names = [function["name"] for tool in req.get("tools", []) for function in tool.get("functionDeclarations", [])]
    is_rest = req.get("continuationToken") == CONTINUATION_TOKEN
    part: Json = {"text": halves(SCRIPT.closing)[1] if is_rest else SCRIPT.closing}
    if command and (call := shell_call(names, command)):
        part = {"functionCall": {"name": call.name, "args": json.loads(call.arguments)}, "thoughtSignature": SIGNATURE}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": FRESH_IN + CACHE_READ,
            "cachedContentTokenCount": CACHE_READ,
            "candidatesTokenCount": VISIBLE_OUT,
            "thoughtsTokenCount": REASONING,
            "totalTokenCount": FRESH_IN + CACHE_READ + VISIBLE_OUT + REASONING,
        },
    }


def gemini_events(_req: Json, reply: Json) -> Iterator[Event]:
    prompt = {name: reply["usageMetadata"][name] for name in ("promptTokenCount", "cachedContentTokenCount")}
    for _ in range(2):
        yield None, {"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}], "usageMetadata": prompt}
    yield None, reply


# --- Faults ---------------------------------------------------------------------


def error_body(path: str, status: int, message: str, code: str | None = None) -> Json:
    """An error in the shape of the provider that the path belongs to."""
    kind = code or ERROR_TYPES.get(status, "api_error")
    if "/v1/messages" in path:
        return {"type": "error", "error": {"type": kind, "message": message}}
    if "enerateContent" in path:
        return {"error": {"code": status, "message": message, "status": GOOGLE_STATUSES.get(status, "UNAVAILABLE")}}
    code = code or OPENAI_CODES.get(status, "server_error" if status >= 500 else kind)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def fault_message(status: int) -> str:
    return {429: "Rate limit reached. Please try again in 10ms.", 503: "Overloaded", 529: "Overloaded"}.get(
        status, f"scripted failure {status}"
    )


def error_event(path: str, status: int, reply: Json) -> Event:
    body = error_body(path, status, fault_message(status))
    if reply.get("object") == "response":
        failed: Json = {**reply, "status": "failed", "output": [], "usage": None, **body}
        return "response.failed", {"type": "response.failed", "response": failed}
    return body.get("type"), body


def declined(reply: Json) -> Json:
    """The same reply, from a model that won't do it."""
    words = "I can't help with that."
    if "candidates" in reply:
        return {**reply, "candidates": [{"finishReason": "SAFETY"}]}
    if "choices" in reply:
        message = {"role": "assistant", "content": words}
        return {**reply, "choices": [{"index": 0, "message": message, "finish_reason": "content_filter"}]}
    if "output" in reply:
        part = {"type": "refusal", "refusal": words, "text": words}
        return {**reply, "output": [{"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [part]}]}
    return {**reply, "content": [{"type": "text", "text": words}], "stop_reason": "refusal"}


def broken_off(reply: Json) -> Json:
    """The first half of Gemini's text."""
    content = {"role": "model", "parts": [{"text": halves(SCRIPT.closing)[0]}]}
    candidate = {"content": content, "finishReason": "CONTINUATION", "continuationToken": CONTINUATION_TOKEN}
    return {**reply, "candidates": [candidate]}


# --- Embeddings -----------------------------------------------------------------


def openai_embeddings(req: Json) -> Json:
    texts = req["input"] if isinstance(req["input"], list) else [req["input"]]
    data = [{"object": "embedding", "index": index, "embedding": VECTOR} for index in range(len(texts))]
    tokens = FRESH_IN * len(texts)
    return {"object": "list", "data": data, "model": req["model"], "usage": {"prompt_tokens": tokens}}


def gemini_embeddings(req: Json) -> Json:
    count = len(req.get("requests", [req]))
    vectors = {"embeddings": [{"values": VECTOR}] * count} if "requests" in req else {"embedding": {"values": VECTOR}}
    return {**vectors, "usageMetadata": {"promptTokenCount": FRESH_IN * count}}


# --- HTTP -----------------------------------------------------------------------

ROUTES = (
    (r"/v1/messages$", messages_reply, messages_events),
    (r"/chat/completions$", chat_reply, chat_events),
    (r"/responses$", responses_reply, responses_events),
    (r":(streamG|g)enerateContent$", gemini_reply, gemini_events),
)


class Server(ThreadingHTTPServer):
    """Holds the options and the request log that handlers share."""

    def __init__(self, options: argparse.Namespace, handler: type[Handler]) -> None:
        super().__init__((options.bind, options.port), handler)
        self.options = options
        self._log_lock = threading.Lock()
        self.faults: Iterator[Fault] = iter(options.faults)

    def record(self, entry: Json) -> None:
        if self.options.log:
            with self._log_lock, open(self.options.log, "a", encoding="utf-8") as log:
                log.write(json.dumps(entry) + "\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server
    entry: Json

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet: --log is the record."""

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            pass  # the client hung up

    def serve(self) -> None:
        self.entry = {"time": time.time(), "method": self.command, "path": self.path, "headers": self.headers.items()}
        try:
            raw = self.read_body()
            self.entry["bytes"] = len(raw)
            if self.headers.get("content-encoding") == "gzip":
                raw = gzip.decompress(raw)
            self.entry["body"] = json.loads(raw) if raw else {}
            self.route(self.entry["body"])
        except (ValueError, LookupError, TypeError, AttributeError, EOFError, gzip.BadGzipFile) as problem:
            self.close_connection = True
            self.send_api_error(400, f"malformed request: {problem}")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def route(self, req: Json) -> None:
        options, path = self.server.options, urlsplit(self.path).path
        if not self.authorized():
            return self.send_api_error(401, "invalid API key")
        if self.headers.get("upgrade", "").lower() == "websocket":
            return self.send_api_error(426, "WebSockets are not supported")
        if self.command == "GET" and path.endswith("/models"):
            model = {"id": "mock", "object": "model", "type": "model"}
            return self.send_json(200, {"object": "list", "data": [model], "has_more": False})
        if self.command == "POST" and path.endswith("/v1/messages/count_tokens"):
            return self.send_json(200, {"input_tokens": FRESH_IN + CACHE_READ + CACHE_WRITE})
        if self.command == "POST" and path.endswith("/embeddings"):
            return self.send_json(200, openai_embeddings(req))
        if self.command == "POST" and path.endswith((":embedContent", ":batchEmbedContents")):
            return self.send_json(200, gemini_embeddings(req))
        for pattern, make_reply, make_events in ROUTES:
            if self.command == "POST" and re.search(pattern, path):
                if options.fail:
                    return self.send_api_error(options.fail, "budget exhausted", options.fail_code, options.fail_header)
                time.sleep(options.delay)
                fault = next(self.server.faults, Fault())
                reply = make_reply(req)
                if fault.what == "refusal":
                    reply = declined(reply)
                elif fault.what == "continuation":
                    reply = broken_off(reply)
                is_stream = req.get("stream") or path.endswith(":streamGenerateContent")
                return self.complete(reply, list(make_events(req, reply)) if is_stream else None, fault)
        self.send_api_error(404, f"no route for {self.command} {path}")

    def complete(self, reply: Json, events: list[Event] | None, fault: Fault) -> None:
        self.entry["fault"] = fault.what
        if fault.what in ("ok", "refusal", "continuation"):
            return self.send_events(events) if events else self.send_json(200, reply)
        if fault.what == "cut":
            self.close_connection = True
            if events and fault.place:
                return self.send_events(fault.events_before(events), ends=False)
            return self.server.record({**self.entry, "status": None})
        status = int(fault.what)
        if events and fault.place:
            return self.send_events([*fault.events_before(events), error_event(self.path, status, reply)])
        self.send_api_error(status, fault_message(status), headers=[("retry-after", "1")] if status == 429 else [])

    def read_body(self) -> bytes:
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            return self.rfile.read(max(0, int(self.headers.get("content-length", 0))))
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        while self.rfile.readline().strip():  # trailers
            pass
        return body

    def authorized(self) -> bool:
        """With --key-from, every credential sent must match, so a leftover placeholder fails."""
        if self.server.options.key_from is None:
            return True
        key = os.environ[self.server.options.key_from]
        sent = [v.removeprefix("Bearer ") for v in self.headers.get_all("authorization", [])]
        sent += self.headers.get_all("x-api-key", []) + self.headers.get_all("x-goog-api-key", [])
        sent += parse_qs(urlsplit(self.path).query).get("key", [])
        return bool(sent) and all(hmac.compare_digest(v.encode(), key.encode()) for v in sent)

    def start(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.server.record({**self.entry, "status": status})
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, status: int, body: Json, headers: Iterable[tuple[str, str]] = ()) -> None:
        data = json.dumps(body).encode()
        self.start(status, [("content-type", "application/json"), ("content-length", str(len(data))), *headers])
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_events(self, events: Iterable[Event], ends: bool = True) -> None:
        self.start(200, [("content-type", "text/event-stream"), ("transfer-encoding", "chunked")])
        for name, data in events:
            text = data if isinstance(data, str) else json.dumps(data)
            frame = ((f"event: {name}\n" if name else "") + f"data: {text}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        if ends:
            self.wfile.write(b"0\r\n\r\n")

    def send_api_error(
        self, status: int, message: str, code: str | None = None, headers: Iterable[tuple[str, str]] = ()
    ) -> None:
        self.send_json(status, error_body(self.path, status, message, code), headers)


def header(text: str) -> tuple[str, str]:
    name, value = text.split(":", 1)
    return name.strip(), value.strip()


def faults(text: str) -> list[Fault]:
    entries = text.split(",")
    form = r"ok|refusal|continuation|(cut|[45]\d\d)(@(first|start|middle))?"
    if not all(re.fullmatch(form, entry) for entry in entries):
        raise ValueError(text)
    return [Fault(*entry.split("@")) for entry in entries]


def main(handler: type[Handler] = Handler) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--port", type=int, default=0, help="loopback port (default: any free one; the URL is printed)")
    add("--bind", default="127.0.0.1", help="address to listen on; in a container, 0.0.0.0")
    add("--run", default=SCRIPT.command, metavar="COMMAND", help="what the model has the agent run")
    add("--then", action="append", default=[], metavar="COMMAND", help="what it has it run next; repeatable")
    add("--delay", type=float, default=0, metavar="SECONDS", help="how long each completion takes")
    add("--faults", type=faults, default=[], metavar="LIST", help="what goes wrong with each completion; see above")
    add("--say", default=SCRIPT.closing, metavar="TEXT", help="what the model says at the end")
    add("--tool", metavar="NAME", help="call this tool in place of the shell, with --run as its JSON arguments")
    add("--insist", action="store_true", help="call the shell even if it is not offered")
    add("--loop", action="store_true", help="make the same call again after every result")
    add("--reasons", action="store_true", help="add signed reasoning to replies that aren't streamed")
    add("--key-from", metavar="VARIABLE", help="answer 401 unless the request carries this variable's value alone")
    add("--log", metavar="FILE", help="append one JSON line per request, keys included: use fake ones")
    add("--fail", type=int, metavar="STATUS", help="answer every completion with this HTTP status")
    add("--fail-code", metavar="CODE", help="error type and code to use with --fail")
    add("--fail-header", type=header, action="append", default=[], metavar="'NAME: VALUE'", help="repeatable")
    options = parser.parse_args()
    SCRIPT.command, SCRIPT.closing = options.run, options.say
    SCRIPT.tool, SCRIPT.insist, SCRIPT.loop = options.tool, options.insist, options.loop
    SCRIPT.later_commands = tuple(options.then)
    SCRIPT.reasons = options.reasons
    with Server(options, handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            pass


if __name__ == "__main__":
    main()
