#!/usr/bin/env bash
# Installs what the tests need besides Rust and Docker. With --no-tests, only what a build and the demo need.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

need cc:build-essential git:git python3:python3 curl:curl
if [ "$(uname)" = Linux ]; then
  # The native engine is enough there.
  [ "${1:-}" != --no-tests ] || exit 0
  # For the tests' own network namespaces, their keychain, their terminals and their other engines.
  PATH=$PATH:/usr/sbin need ip:iproute2 nsenter:util-linux \
    dbus-run-session:dbus gnome-keyring-daemon:gnome-keyring secret-tool:libsecret-tools strace:strace tmux:tmux \
    podman:podman newuidmap:uidmap runsc:runsc ssh:openssh-client openssl:openssl
  # A real browser, for the page of `show --html`.
  need chromium-headless-shell:chromium-headless-shell
  # Real filters, for the tests of a copy.
  need git-lfs:git-lfs git-crypt:git-crypt
fi
[ "${1:-}" = --no-tests ] || docker compose version >/dev/null 2>&1 || need docker-compose:docker-compose
if ! docker info >/dev/null; then
  echo "Docker does not answer. Start it, and check that this user may use it." >&2
  exit 1
fi
