#!/usr/bin/env bash
# Runs whichever Compose is installed, on compose.yaml.
set -euo pipefail
cd "$(dirname "$0")/.."
if docker compose version >/dev/null 2>&1; then
  exec docker compose -f compose.yaml "$@"
fi
exec docker-compose -f compose.yaml "$@"
