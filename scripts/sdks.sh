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
# A tool that reads a version from git, which a test runs in a turn and outside.
once setuptools-scm python3 -m pip install "${for_image[@]}" --no-compile --no-warn-conflicts \
  --target "$target/setuptools-scm" setuptools-scm==10.3.4
# Real MCP servers, which a test serves as an index.
once wheels python3 -m pip download "${for_image[@]}" --dest "$target/wheels" mcp-server-time==2026.10.19
once git-wheels python3 -m pip download "${for_image[@]}" --dest "$target/git-wheels" mcp-server-git==2026.10.19
# Clients that run on the host.
once python-sdk in_venv "$target/python-sdk" agentnode-sdk==0.24.1
once clients in_venv "$target/clients" mcp==2.4.1 claude-agent-sdk==0.2.205
