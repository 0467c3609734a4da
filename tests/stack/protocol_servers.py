"""Real servers of gRPC, WebSockets and HTTP/2, to run inside the lab: protocol_servers.py LAB_DIR

Each says back the credentials that it was shown, and logs them to LAB_DIR/events.

    7443    gRPC        7444    WebSockets, with compression        7445    HTTP/2
"""

from __future__ import annotations

import asyncio
import ssl
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from hypercorn.asyncio import serve as serve_http
from hypercorn.config import Config
from websockets.asyncio.server import serve as serve_websockets

DIR = Path(sys.argv[1])
PEM = DIR / "server.pem"


def log(event: str) -> None:
    with (DIR / "events").open("a") as events:
        events.write(event + "\n")


def whoami(_request: bytes, context: Any) -> bytes:
    shown = dict(context.invocation_metadata()).get("authorization", "")
    log(f"grpc {shown}")
    context.set_trailing_metadata([("seen", shown), ("seen-bin", shown.encode())])
    return f"you are {shown}{' ' * 1000}".encode()


def chat(requests: Iterator[bytes], _context: Any) -> Iterator[bytes]:
    yield from requests


def fail(_request: bytes, context: Any) -> None:
    context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")


async def websocket(connection: Any) -> None:
    shown = connection.request.headers.get("Authorization", "")
    log(f"websocket {connection.request.path} {shown}")
    await connection.send(["you are ", shown[:12], shown[12:]])
    async for message in connection:
        await connection.send(message)


async def web(scope: Any, receive: Any, send: Any) -> None:
    if scope["type"] != "http":
        return
    size, has_more = 0, True
    while has_more:
        part = await receive()
        size, has_more = size + len(part.get("body", b"")), part.get("more_body", False)
    shown = dict(scope["headers"]).get(b"authorization", b"").decode()
    seen = f"HTTP/{scope['http_version']} {scope['method']} {scope['path']} {size} {shown}"
    log(seen)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": seen.encode() + b"\n"})


async def main() -> None:
    methods = {
        "Whoami": grpc.unary_unary_rpc_method_handler(whoami),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Delete": grpc.stream_stream_rpc_method_handler(chat),
    }
    handlers = [grpc.method_handlers_generic_handler("toy.Toy", methods)]
    server = grpc.server(ThreadPoolExecutor(8), handlers, compression=grpc.Compression.Gzip)
    server.add_secure_port("0.0.0.0:7443", grpc.ssl_server_credentials([(PEM.read_bytes(), PEM.read_bytes())]))
    server.start()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(PEM)
    await serve_websockets(websocket, "0.0.0.0", 7444, ssl=tls, max_size=None)

    config = Config()
    config.bind, config.certfile, config.keyfile, config.errorlog = ["0.0.0.0:7445"], str(PEM), str(PEM), None

    async def announce() -> None:
        print("ready", flush=True)
        await asyncio.Event().wait()

    await serve_http(web, config, shutdown_trigger=announce)


asyncio.run(main())
