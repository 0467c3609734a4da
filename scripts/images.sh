#!/usr/bin/env bash
# Builds and pins `base`, then the recipes named: images.sh AGENTNODE [RECIPE|stack|clients|awkward]...
# With no argument, it only makes the Debian image, which needs no agentnode.
# Where apt exists, the base is made from Debian's packages and no container registry is contacted.
# It uses the engine in AGENTNODE_ENGINE; by default Docker, or the native one if no Docker answers.
set -euo pipefail
agentnode=${1:+$(cd "$(dirname "$1")" && pwd)/$(basename "$1")}
cd "$(dirname "$0")/.."
. scripts/common.sh

if [ -z "${AGENTNODE_ENGINE:-}" ]; then
  if docker info >/dev/null 2>&1; then AGENTNODE_ENGINE=docker; else AGENTNODE_ENGINE=native; fi
fi
export AGENTNODE_ENGINE

bootstrap="agentnode-bootstrap:bookworm-tools"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Shows a step's output only if it fails.
quietly() {
  local log
  log=$(mktemp "$scratch/log.XXXXXX")
  "$@" 2>"$log" || { cat "$log" >&2; return 1; }
}

bootstrap_debian() {
  echo "Making a Debian image from its packages. This takes about a minute, once." >&2
  need mmdebstrap:mmdebstrap
  [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || apt_install debian-archive-keyring
  # Debian's own image has one host for all of its sources too, so a mirror of that one is enough.
  # shellcheck disable=SC2016 # $1 is the hook's own argument
  quietly as_root mmdebstrap --variant=minbase \
    --include=ca-certificates,curl,git,less,openssh-client,procps,python3,python3-pip,python3-venv \
    --include=g++,gcc,jq,libc6-dev,make,nano,patch,python3-dev,ripgrep \
    --customize-hook='rm -f "$1/etc/resolv.conf" "$1/etc/hostname"' \
    --customize-hook='sed -i s/security.debian.org/deb.debian.org/ "$1/etc/apt/sources.list"' \
    bookworm - >"$scratch/debian.tar"
}

# Prints the Debian image's ID, or the name of its pin.
debian_image() {
  if [ "$AGENTNODE_ENGINE" = native ]; then
    if [[ $("$agentnode" sandbox doctor --image debian || true) != *"ok    image"* ]]; then
      bootstrap_debian
      "$agentnode" sandbox import "$scratch/debian.tar" --as debian >&2
    fi
    echo debian
    return
  fi
  if ! docker image inspect "$bootstrap" >/dev/null 2>&1; then
    bootstrap_debian
    docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
      "$scratch/debian.tar" "$bootstrap" >/dev/null
  fi
  docker image inspect -f '{{.Id}}' "$bootstrap"
}

shopt -s inherit_errexit 2>/dev/null || true
base=
if have apt-get; then base=$(debian_image); fi
[ -n "$agentnode" ] || exit 0
pinned=$(quietly "$agentnode" sandbox build base ${base:+--base "$base"})
echo "$pinned"

build() {
  local recipe=$1 digest
  if [ -f "tests/stack/$recipe.Dockerfile" ]; then
    digest=${pinned##*sha256:}
    quietly docker build --quiet --tag "agentnode-$recipe" --build-arg "BASE=agentnode-base:${digest:0:12}" \
      --file "tests/stack/$recipe.Dockerfile" tests/stack >/dev/null
  else
    quietly "$agentnode" sandbox build "$recipe"
  fi
}

# Each spends much of its time downloading.
builds=()
for recipe in "${@:2}"; do
  build "$recipe" &
  builds+=($!)
done
status=0
for pid in "${builds[@]}"; do
  wait "$pid" || status=1
done
exit "$status"
