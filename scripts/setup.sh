#!/usr/bin/env bash
# Installs what the demo and the tests need besides Rust and Docker.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

need cc:build-essential git:git python3:python3 curl:curl
# For the tests' own network namespaces, their keychain and their terminals.
[ "$(uname)" != Linux ] || PATH=$PATH:/usr/sbin need ip:iproute2 nsenter:util-linux \
  dbus-run-session:dbus gnome-keyring-daemon:gnome-keyring secret-tool:libsecret-tools strace:strace tmux:tmux \
  podman:podman newuidmap:uidmap runsc:runsc ssh:openssh-client openssl:openssl
docker compose version >/dev/null 2>&1 || need docker-compose:docker-compose
if ! docker info >/dev/null; then
  echo "Docker does not answer. Start it, and check that this user may use it." >&2
  exit 1
fi
