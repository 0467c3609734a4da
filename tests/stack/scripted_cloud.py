#!/usr/bin/env python3
"""The scripted provider, as Bedrock, Vertex and Azure, with the services that issue their credentials.

It needs botocore and google-auth, which check the signatures. It takes scripted_provider.py's options, and:

    --uses N    an issued credential has expired after N calls, though it was said to last
    --life S    how many seconds an issued credential is said to last

The key of ``--key-from`` never expires. It is the secret of the access key AKIDLASTING, a bearer
token, an API key, and what the issuers want to be shown. A model named ``*echo*`` says back the
credentials of its request, and one named ``*missing*`` is not deployed.

    POST /model/ID/invoke, /invoke-with-response-stream, /count-tokens      Bedrock
    POST /mantle/...                                                        Bedrock Mantle
    POST .../publishers/MAKER/models/ID:ACTION                              Vertex
    POST /openai/..., /anthropic/...                                        Azure
    GET  /issue/container; POST /issue/sts; PUT, GET /latest/...            AWS's credentials
    GET  /issue/sso/...                                                     AWS's single sign-on
    POST /issue/google, /issue/...:generateAccessToken; GET /computeMetadata/...    Google's tokens
    POST /issue/public-key                      A service account's, in PEM, by which its own tokens are checked
    POST /TENANT/oauth2/v2.0/token; GET /metadata/identity/..., /issue/app          Entra's tokens
"""

from __future__ import annotations

import base64
import json
import os
import re
import struct
import sys
import threading
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote, urlsplit

import scripted_provider as provider
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from google.auth import jwt
from scripted_provider import Event, Json

LASTING_ID = "AKIDLASTING"
# Every issued secret starts so, for a test to search by.
ISSUED = "issued-canary-"
SIGV4 = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/\d{8}/([\w-]+)/([\w-]+)/aws4_request, SignedHeaders=(\S+), Signature=(\w+)"
)
VERTEX = re.compile(r"/v1(?:beta1)?/projects/[^/]+/locations/[^/]+/publishers/(\w+)/models/([^/:]+):(\w+)")
PROOFS = ("refresh_token", "subject_token", "client_secret", "client_assertion", "WebIdentityToken")
EXCEPTIONS = {"rate_limit_error": "throttlingException", "overloaded_error": "serviceUnavailableException"}


@dataclass
class Issuer:
    uses: int = sys.maxsize
    life: int = 3600
    # For each credential, by its number: the calls that it has left, and when it ends.
    issued: list[list[float]] = field(default_factory=list)
    public_key: bytes = b""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def issue(self) -> int:
        with self.lock:
            self.issued.append([self.uses, time.time() + self.life])
            return len(self.issued) - 1

    def accepts(self, secret: str) -> bool:
        if self.public_key:
            return self.is_signed(secret)
        number = re.fullmatch(rf"{ISSUED}token-(\d+)", secret)
        if not number or int(number[1]) >= len(self.issued):
            return False
        with self.lock:
            credential = self.issued[int(number[1])]
            credential[0] -= 1
            return credential[0] >= 0 and time.time() < credential[1]

    def is_signed(self, token: str) -> bool:
        try:
            claims = jwt.decode(token, self.public_key)
        except ValueError:
            return False
        return bool(claims["scope"] == "https://www.googleapis.com/auth/cloud-platform")

    def for_aws(self) -> Json:
        number = self.issue()
        return {
            "AccessKeyId": f"ASIAISSUED{number}",
            "SecretAccessKey": f"{ISSUED}secret-{number}",
            "SessionToken": f"{ISSUED}token-{number}",
            "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + self.life)),
        }

    def for_oauth(self) -> Json:
        kind = {"expires_in": self.life, "token_type": "Bearer", "issued_token_type": "access_token"}
        return {"access_token": f"{ISSUED}token-{self.issue()}", **kind}


ISSUER = Issuer()


def frame(headers: dict[str, str], payload: Json) -> bytes:
    """One message of an AWS event stream."""
    head = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in {**headers, ":content-type": "application/json"}.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(head) + len(body) + 16, len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


def frame_of(event: Json) -> bytes:
    if event["type"] == "error":
        kind = EXCEPTIONS.get(event["error"]["type"], "internalServerException")
        return frame({":message-type": "exception", ":exception-type": kind}, {"message": event["error"]["message"]})
    if event["type"] == "message_stop":
        event = {**event, "amazon-bedrock-invocationMetrics": {"inputTokenCount": provider.FRESH_IN}}
    encoded = base64.b64encode(json.dumps(event).encode()).decode()
    return frame({":message-type": "event", ":event-type": "chunk"}, {"bytes": encoded, "p": "abcdefgh"})


class Handler(provider.Handler):
    raw = b""
    is_bedrock = False

    @property
    def key(self) -> str:
        return os.environ[self.server.options.key_from]

    def read_body(self) -> bytes:
        self.raw = super().read_body()
        return self.raw if self.raw.startswith(b"{") else b""

    def authorized(self) -> bool:
        """``route`` has seen to that."""
        return True

    def route(self, req: Json) -> None:
        path = urlsplit(self.path).path
        self.is_bedrock = path.startswith("/model/")
        if re.match(r"/(issue|latest|computeMetadata|metadata)/|/[^/]+/oauth2/", path):
            self.entry["issuer"] = True
            return self.issue(path, req)
        if not self.has_credentials(path):
            return None
        if "missing" in f"{path} {req.get('model')}":
            return self.send_api_error(404, "there is no such deployment")
        if "echo" in f"{path} {req.get('model')}":
            # Twice, so that each half of a stream has all of it.
            provider.SCRIPT.closing = str(self.headers.items()) * 2
        if self.is_bedrock:
            return self.as_bedrock(path, req)
        if vertex := VERTEX.fullmatch(path):
            return self.as_vertex(vertex[1], unquote(vertex[2]), vertex[3], req)
        return super().route(req)

    # --- Credentials ---

    def issue(self, path: str, req: Json) -> None:
        form = {name: values[0] for name, values in parse_qs(self.raw.decode()).items()} | req
        self.entry["body"] = form
        shown = [self.headers["x-identity-header"], *(form.get(name) for name in PROOFS)]
        if path == "/latest/api/token":
            return self.send_text("session", ("x-aws-ec2-metadata-token-ttl-seconds", "21600"))
        if path.endswith("/security-credentials/"):
            return self.send_text("role")
        if path.startswith("/latest/") or (path == "/issue/container" and self.headers["authorization"] == self.key):
            issued = ISSUER.for_aws()
            return self.send_json(200, {**issued, "Token": issued["SessionToken"], "Code": "Success"})
        if path.startswith("/issue/sts") and (self.key in shown or self.signature_fault("sts") is None):
            fields = "".join(f"<{name}>{value}</{name}>" for name, value in ISSUER.for_aws().items())
            action = form["Action"]
            result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
            return self.send_text(f"<{action}Response>{result}</{action}Response>")
        if path.startswith("/issue/sso/") and self.headers["x-amz-sso_bearer_token"] == self.key:
            role = {name[0].lower() + name[1:]: value for name, value in ISSUER.for_aws().items()}
            expiration = int(time.time() + ISSUER.life) * 1000
            return self.send_json(200, {"roleCredentials": {**role, "expiration": expiration}})
        if path == "/issue/public-key":
            ISSUER.public_key = self.raw
            return self.send_text("")
        bearer = self.headers.get("authorization", "").removeprefix("Bearer ")
        if path.endswith(":generateAccessToken") and ISSUER.accepts(bearer):
            issued = ISSUER.for_aws()
            return self.send_json(200, {"accessToken": issued["SessionToken"], "expireTime": issued["Expiration"]})
        if self.key in shown or self.headers["metadata-flavor"] == "Google" or self.headers["metadata"] == "true":
            return self.send_json(200, ISSUER.for_oauth(), [("metadata-flavor", "Google")])
        return self.send_json(400, {"error": "invalid_grant", "error_description": "the login has ended"})

    def has_credentials(self, path: str) -> bool:
        """Answers the request if it has none."""
        authorization = self.headers.get("authorization", "")
        if authorization.startswith("AWS4-"):
            fault = self.signature_fault("bedrock" if self.is_bedrock else "bedrock-mantle")
            if fault:
                message = f"The security token or the signature is wrong: {self.headers.items()}"
                self.send_json(403, {"message": message}, [("x-amzn-ErrorType", f"{fault}:http://internal.test/")])
            return fault is None
        sent = {authorization.removeprefix("Bearer ")} if authorization.startswith("Bearer ") else set()
        if path.startswith("/openai/"):
            sent.update(self.headers.get_all("api-key", []))
        if path.startswith("/anthropic/"):
            sent.update(self.headers.get_all("x-api-key", []))
        if len(sent) == 1 and (self.key in sent or ISSUER.accepts(*sent)):
            return True
        self.send_api_error(401, "the token has expired, or is wrong")
        return False

    def signature_fault(self, service: str) -> str | None:
        parts = SIGV4.fullmatch(self.headers.get("authorization", ""))
        if not parts:
            return "UnrecognizedClientException"
        key_id, region, scope, names, signature = parts.groups()
        token = self.headers.get("x-amz-security-token")
        secret = self.key if key_id == LASTING_ID else f"{ISSUED}secret-{key_id.removeprefix('ASIAISSUED')}"
        signed = {name: ",".join(self.headers.get_all(name, [])) for name in names.split(";")}
        request = AWSRequest(self.command, f"http://{self.headers['host']}{self.path}", signed, self.raw)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key_id, secret, token), service, region)
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        self.entry["signature"] = {"sent": signature, "botocore": expected, "region": region, "service": scope}
        if signature != expected or not {"host", "x-amz-date"} <= set(signed):
            return "InvalidSignatureException"
        return None if key_id == LASTING_ID or ISSUER.accepts(token or "") else "ExpiredTokenException"

    # --- Layouts ---

    def as_anthropic(self, route: str, req: Json) -> None:
        if "anthropic_version" not in req:
            return self.send_api_error(400, "anthropic_version: Field required")
        self.path = route
        return super().route(req)

    def as_bedrock(self, path: str, req: Json) -> None:
        _, _, model, action = path.split("/")
        if action == "count-tokens":
            self.entry["body"] = json.loads(base64.b64decode(req["input"]["invokeModel"]["body"]))
            return self.send_json(200, {"inputTokens": 150})
        if extra := {"model", "stream"} & set(req):
            return self.send_api_error(400, f"{extra}: Extra inputs are not permitted")
        return self.as_anthropic("/v1/messages", {**req, "model": unquote(model), "stream": action != "invoke"})

    def as_vertex(self, maker: str, model: str, action: str, req: Json) -> None:
        if model == "count-tokens":
            return self.as_anthropic("/v1/messages/count_tokens", req)
        if "model" in req:
            return self.send_api_error(400, "model: Extra inputs are not permitted")
        if maker == "anthropic":
            return self.as_anthropic("/v1/messages", {**req, "model": model})
        if action == "predict":
            embeddings = {"values": provider.VECTOR, "statistics": {"token_count": provider.FRESH_IN}}
            return self.send_json(200, {"predictions": [{"embeddings": embeddings} for _ in req["instances"]]})
        if action == "countTokens":
            return self.send_json(200, {"totalTokens": 150})
        return super().route(req)

    # --- Replies ---

    def send_text(self, text: str, *headers: tuple[str, str]) -> None:
        self.start(200, [("content-length", str(len(text))), *headers])
        self.wfile.write(text.encode())

    def send_api_error(
        self, status: int, message: str, code: str | None = None, headers: Iterable[tuple[str, str]] = ()
    ) -> None:
        if self.is_bedrock:
            return self.send_json(status, {"message": message}, headers)
        return super().send_api_error(status, message, code, headers)

    def send_events(self, events: Iterable[Event], ends: bool = True) -> None:
        if not self.is_bedrock:
            return super().send_events(events, ends)
        self.start(200, [("content-type", "application/vnd.amazon.eventstream"), ("transfer-encoding", "chunked")])
        data = b"".join(frame_of(event) for name, event in events if name != "ping" and isinstance(event, dict))
        # In pieces that have nothing to do with the frames.
        for start in range(0, len(data), 97):
            piece = data[start : start + 97]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if ends:
            self.wfile.write(b"0\r\n\r\n")
        return None


def take_option(name: str, default: int) -> int:
    if name not in sys.argv:
        return default
    place = sys.argv.index(name)
    _, value = sys.argv.pop(place), sys.argv.pop(place)
    return int(value)


if __name__ == "__main__":
    ISSUER.uses, ISSUER.life = take_option("--uses", ISSUER.uses), take_option("--life", ISSUER.life)
    provider.main(Handler)
