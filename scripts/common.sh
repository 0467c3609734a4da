# shellcheck shell=bash
# Shared by the other scripts.

have() { command -v "$1" >/dev/null 2>&1; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
  if ! have apt-get; then
    echo "Please install: $*" >&2
    return 1
  fi
  # A third party's broken source must not stop Debian's own packages from being installed.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# need PROGRAM:PACKAGE... installs the packages whose programs are missing.
need() {
  local pair missing=()
  for pair in "$@"; do
    have "${pair%%:*}" || missing+=("${pair#*:}")
  done
  [ "${#missing[@]}" = 0 ] || apt_install "${missing[@]}"
}

target=${CARGO_TARGET_DIR:-target}

# once NAME COMMAND... runs the command unless it has already run to its end.
once() {
  local made=$target/$1
  shift
  [ "$(cat "$made.done" 2>/dev/null)" != "$*" ] || return 0
  rm -rf "$made"
  "$@"
  echo "$*" >"$made.done"
}

in_venv() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile "${@:2}"
}

# wait_until SECONDS COMMAND... fails if the command has not succeeded by then.
wait_until() {
  local deadline=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    [ "$SECONDS" -lt "$deadline" ] || { echo "Not within $1 s: ${*:2}" >&2; return 1; }
    sleep 0.2
  done
}

# Removes the empty control groups beneath a top-level one of this name.
remove_control_groups() {
  find "/sys/fs/cgroup/$1" /sys/fs/cgroup/*/"$1" -depth -type d -exec rmdir {} + 2>/dev/null || true
}

# The tag of a pin in $AGENTNODE_CONFIG, by which `docker save` keeps its name.
tag_of() {
  python3 -c 'import json, sys; print(f"agentnode-{sys.argv[1]}:" + json.load(sys.stdin)["pins"][sys.argv[1]]["image"][7:19])' \
    "$1" <"$AGENTNODE_CONFIG/images.json"
}
