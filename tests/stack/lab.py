#!/usr/bin/env python3
"""A small internet for the egress tests. Run it in network and mount namespaces of its own.

Every name resolves to PUBLIC, which is on this namespace's loopback, except that ``loopback.*``
resolves to 127.0.0.1 and ``proxied.*`` doesn't resolve. Whatever arrives is logged to DIR/events.

    53          DNS                     80, 443, 8443   HTTP and HTTPS, see Web
    3128        a company proxy         7001, 7002      a greeting, then an echo
    7003        bytes without end       22, 5432        relayed into the container given
"""

from __future__ import annotations

import gzip
import os
import resource
import selectors
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

PUBLIC = "11.22.33.44"
DIR = Path(sys.argv[1])


def log(event: str) -> None:
    with (DIR / "events").open("a") as events:
        events.write(event + "\n")


def serve_dns(server: socket.socket) -> None:
    while True:
        query, asker = server.recvfrom(512)
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        wants_ipv4, exists = query[at + 2] == 1, labels[0] != "proxied"
        log(f"dns {'A' if wants_ipv4 else 'other'} {'.'.join(labels)}")
        record = b""
        if wants_ipv4 and exists:
            address = "127.0.0.1" if labels[0] == "loopback" else PUBLIC
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
        header = bytes([0x85, 0x80 if exists else 0x83, 0, 1, 0, bool(record), 0, 0, 0, 0])
        server.sendto(query[:2] + header + query[12 : at + 5] + record, asker)


class Web(SimpleHTTPRequestHandler):
    """Serves DIR/www, git under /git, and a few routes that misbehave on purpose."""

    protocol_version = "HTTP/1.1"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args, directory=str(DIR / "www"))

    def log_message(self, format: str, *args: Any) -> None:
        """The events file is the record."""

    def answer(self, status: int, body: bytes, *headers: tuple[str, str]) -> None:
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", str(len(body)))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def serve(self) -> None:
        body, url = self.read_body(), urlsplit(self.path)
        seen = f"{self.command} {self.path} {self.headers.items()} {body[:200]!r}"
        log(f"http {self.headers['Host']} {seen}")
        if url.path.startswith("/git/"):
            self.serve_git(url.path.removeprefix("/git"), url.query, body)
        elif url.path == "/redirect":
            self.answer(302, b"", ("Location", url.query))
        elif url.path == "/echo":
            self.answer(200, seen.encode(), ("X-Seen", self.headers.get("Authorization", "")))
        elif url.path == "/echo-gzip":
            self.answer(200, gzip.compress(seen.encode()), ("Content-Encoding", "gzip"))
        elif url.path == "/events":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + (DIR / "events").read_bytes())
            self.close_connection = True
        elif url.path == "/cut":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n")
            self.close_connection = True
        elif url.path == "/websocket":
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            self.wfile.write(self.rfile.readline())
            self.close_connection = True
        elif url.path.startswith("/files/"):
            (super().do_HEAD if self.command == "HEAD" else super().do_GET)()
        else:
            self.answer(200, f"hello from {self.headers['Host']}\n".encode())

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def serve_git(self, path: str, query: str, body: bytes) -> None:
        login = DIR / "git-login"
        if login.exists() and self.headers.get("Authorization") != login.read_text():
            return self.answer(401, b"", ("WWW-Authenticate", "Basic realm=git"))
        variables = {
            "GIT_PROJECT_ROOT": str(DIR),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        reply = subprocess.check_output(["git", "http-backend"], input=body, env=os.environ | variables)
        head, _, content = reply.partition(b"\r\n\r\n")
        headers = [line.partition(": ") for line in head.decode().splitlines()]
        self.answer(200, content, *((name, value) for name, _, value in headers))


def splice(first: socket.socket, second: socket.socket) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(first, selectors.EVENT_READ, second)
        selector.register(second, selectors.EVENT_READ, first)
        while True:
            for ready, _ in selector.select():
                if not (data := os.read(ready.fd, 65536)):
                    return
                ready.data.sendall(data)


def company_proxy(client: socket.socket) -> None:
    head = client.recv(65536)
    method, target = head.decode().split()[:2]
    log(f"proxy {method} {target} {'with' if b'dTpw' in head else 'without'} login")
    if method != "CONNECT":
        return client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nfrom proxy")
    with socket.create_connection((PUBLIC, int(target.split(":")[1]))) as server:
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        splice(client, server)


def greet_and_echo(client: socket.socket) -> None:
    client.sendall(b"greetings\n")
    while data := client.recv(65536):
        client.sendall(data)
    client.sendall(b"goodbye\n")


def flood(client: socket.socket) -> None:
    while True:
        client.sendall(bytes(65536))


def web(tls: ssl.SSLContext | None) -> Callable[[socket.socket], object]:
    return lambda client: Web(tls.wrap_socket(client, server_side=True) if tls else client, ("", 0), None)


def in_container(*command: str) -> Callable[[socket.socket], object]:
    return lambda client: subprocess.call(
        ["docker", "exec", "-i", sys.argv[2], *command], stdin=client.fileno(), stdout=client.fileno()
    )


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 1024
    daemon_threads = True

    def __init__(self, port: int, serve: Callable[[socket.socket], object]) -> None:
        super().__init__(("0.0.0.0", port), socketserver.BaseRequestHandler)
        self.port, self.serve = port, serve

    def finish_request(self, request: Any, client_address: Any) -> None:
        log(f"connection {self.port}")
        with suppress(OSError):
            self.serve(request)


def main() -> None:
    if len(socket.if_nameindex()) > 1 and Path("/proc/net/route").read_text().count("\n") > 1:
        sys.exit("this must run in a network namespace of its own")
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    (DIR / "resolv.conf").write_text("nameserver 127.0.0.1\nsearch corp.test\n")
    setup = f"ip link set lo up; ip address add {PUBLIC}/32 dev lo; mount --bind {DIR}/resolv.conf /etc/resolv.conf"
    subprocess.check_call(["sh", "-ec", "PATH=$PATH:/usr/sbin; " + setup])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(DIR / "server.pem")
    services: dict[int, Callable[[socket.socket], object]] = {
        22: in_container("/usr/sbin/sshd", "-i"),
        80: web(None),
        443: web(tls),
        3128: company_proxy,
        5432: in_container("socat", "-", "UNIX-CONNECT:/run/postgresql/.s.PGSQL.5432,retry=100,interval=0.2"),
        7001: greet_and_echo,
        7002: greet_and_echo,
        7003: flood,
        8443: web(tls),
    }
    for port, serve in services.items():
        threading.Thread(target=Server(port, serve).serve_forever, daemon=True).start()
    with socket.socket(type=socket.SOCK_DGRAM) as names:
        names.bind(("127.0.0.1", 53))
        print("ready", flush=True)
        serve_dns(names)


if __name__ == "__main__":
    main()
