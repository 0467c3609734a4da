#!/usr/bin/env bash
# Makes a wheel of this binary, installs it, and runs the Python tests on it: test-python.sh AGENTNODE [PYTEST'S OPTION]...
# It needs the images and the clients that `make test` sets up.
set -euo pipefail
agentnode=$(realpath "$1")
cd "$(dirname "$0")/.."
. scripts/common.sh

TEST_TARGET=$(realpath "$target")
export TEST_TARGET
WHEEL_BINARY=$agentnode "$target/uv/bin/uv" pip install --quiet --no-cache --reinstall-package agentnode-sandbox \
  --python "$target/python" .
"$target/python/bin/python" -m pytest -q "${@:2}"
[ $# -gt 1 ] || "$target/old-e2b/bin/python" -m pytest -q python/tests/test_e2b.py
