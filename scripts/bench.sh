#!/usr/bin/env bash
# Installs the baselines, and measures: bench.sh AGENTNODE [PART...]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

scripts/sdks.sh
need pgrep:procps bwrap:bubblewrap /usr/bin/time:time
if [ $# = 1 ] || [[ "${*:2}" =~ tool|model_call ]]; then
  once litellm in_venv "$target/litellm" 'litellm[proxy]==1.108.22'
fi
# Inspect's Docker sandbox needs Compose 2.
if ! docker compose version >/dev/null 2>&1 && { [ $# = 1 ] || [[ "${*:2}" =~ python ]]; }; then
  once compose micromamba create -q -y -p "$(realpath "$target")/compose" -c conda-forge docker-compose
fi
python3 benches/bench.py "$1" "$target" "${@:2}"
