"""The benchmark's servers on loopback, and the client that times model calls. Standard library only.

servers.py serve             prints its port; POST is a streamed completion, GET /N is N bytes
servers.py call URL COUNT    prints the milliseconds of each call
servers.py get PLACE COUNT   the same, for requests for 1,000 bytes on one connection
"""

from __future__ import annotations

import json
import os
import socket
import socketserver
import sys
import tempfile
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

REQUEST_BYTES = 50_000
BLOCK = 16 << 20


def stream() -> bytes:
    common = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o-mini"}
    deltas = [{"index": 0, "delta": {"content": "word "}, "finish_reason": None}] * 10
    last = {"index": 0, "delta": {}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 12_000, "completion_tokens": 10, "total_tokens": 12_010}
    events = [common | {"choices": [choice]} for choice in (*deltas, last)] + [common | {"choices": [], "usage": usage}]
    parts = [f"data: {data}\n\n" for data in (*map(json.dumps, events), "[DONE]")]
    head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    return (head + "".join(f"{len(part):x}\r\n{part}\r\n" for part in (*parts, ""))).encode()


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    reply = stream()

    def handle(self) -> None:
        while first := self.rfile.readline().split():
            headers = dict(line.lower().split(b":", 1) for line in iter(self.rfile.readline, b"\r\n"))
            self.rfile.read(int(headers.get(b"content-length", 0)))
            if first[0] == b"POST":
                self.wfile.write(self.reply)
            else:
                self.send_zeros(int(first[1].strip(b"/")))

    def send_zeros(self, size: int) -> None:
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n".encode())
        with tempfile.TemporaryFile() as zeros:
            zeros.truncate(BLOCK)
            while size:
                size -= os.sendfile(self.request.fileno(), zeros.fileno(), 0, min(size, BLOCK))


def call(url: str, count: int) -> list[float]:
    messages = [{"role": "user", "content": "word " * (REQUEST_BYTES // 100)}] * 20
    body = json.dumps({"model": "gpt-4o-mini", "stream": True, "messages": messages}).encode()
    where, times = urlsplit(url), []
    connection = HTTPConnection(where.netloc)
    connection.connect()
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(count):
        started = time.perf_counter()
        headers = {"Authorization": "Bearer fake", "Content-Type": "application/json"}
        connection.request("POST", where.path + "/chat/completions", body, headers)
        if b"[DONE]" not in (reply := connection.getresponse().read()):
            sys.exit(reply.decode())
        times.append((time.perf_counter() - started) * 1000)
    return times


def get(place: str, count: int) -> list[float]:
    connection, times = HTTPConnection(place), []
    for _ in range(count):
        started = time.perf_counter()
        connection.request("GET", "/1000")
        if len(connection.getresponse().read()) != 1000:
            sys.exit("the reply was cut")
        times.append((time.perf_counter() - started) * 1000)
    return times


if __name__ == "__main__":
    if client := {"call": call, "get": get}.get(sys.argv[1]):
        print(json.dumps(client(sys.argv[2], int(sys.argv[3]))))
    else:
        socketserver.ThreadingTCPServer.daemon_threads = True
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
            print(server.server_address[1], flush=True)
            server.serve_forever()
