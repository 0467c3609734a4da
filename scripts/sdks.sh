#!/usr/bin/env bash
# Downloads the real clients and servers that the tests use, once.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

python3 -c 'import ensurepip, pip' 2>/dev/null || apt_install python3-pip python3-venv
# The base image's Python, whatever the host's is.
for_image=(--quiet --disable-pip-version-check --python-version 3.11 --only-binary :all:)

# The providers' SDKs, which a test copies into a turn.
once sdks python3 -m pip install "${for_image[@]}" --no-compile --no-warn-conflicts --target "$target/sdks" \
  anthropic==2.25.0 openai==3.76.1 google-genai==3.12.0
# Clients of gRPC, WebSockets and MCP, which a test copies into a turn.
once protocols python3 -m pip install "${for_image[@]}" --no-compile --no-warn-conflicts --target "$target/protocols" \
  grpcio==1.86.1 websockets==17.4 mcp==2.4.1
# A tool that reads a version from git, which a test runs in a turn and outside.
once setuptools-scm python3 -m pip install "${for_image[@]}" --no-compile --no-warn-conflicts \
  --target "$target/setuptools-scm" setuptools-scm==10.3.4
# Real MCP servers, which a test serves as an index.
once wheels python3 -m pip download "${for_image[@]}" --dest "$target/wheels" mcp-server-time==2026.10.19
once git-wheels python3 -m pip download "${for_image[@]}" --dest "$target/git-wheels" mcp-server-git==2026.10.19
# Clients that run on the host.
once python-sdk in_venv "$target/python-sdk" agentnode-sdk==0.24.1
once clients in_venv "$target/clients" mcp==2.4.1 claude-agent-sdk==0.2.205
# What the Python package's tests run against. pip would take minutes over these.
once uv in_venv "$target/uv" uv==0.13.17
with_uv() {
  "$target/uv/bin/uv" venv --quiet --python "$(command -v python3)" "$1"
  "$target/uv/bin/uv" pip install --quiet --compile-bytecode --python "$1" pytest==9.2.0 pytest-asyncio==1.5.0 "${@:2}"
}
once python with_uv "$target/python" e2b==2.68.0 e2b-code-interpreter==2.11.15 inspect-ai==0.3.299 deepagents==0.7.32 \
  langchain-tests==1.1.9 mini-swe-agent==2.4.6 prometheus-client==0.27.0 websockets==17.4 hatchling==1.33.0 \
  playwright==1.66.1
# The clouds' own SDKs, which judge what the broker sends; and servers, among them one of the older MCP.
once clouds with_uv "$target/clouds" boto3==1.45.11 anthropic==2.25.0 openai==3.76.1 google-genai==3.12.0 \
  grpcio==1.86.1 hypercorn==0.18.0 mcp==1.30.0
once old-e2b with_uv "$target/old-e2b" e2b==2.9.0
