#!/usr/bin/env bash
# Installs the baselines, and measures: bench.sh AGENTNODE [PART...]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

need pgrep:procps bwrap:bubblewrap /usr/bin/time:time
if [ $# = 1 ] || [[ "${*:2}" =~ tool|model_call ]]; then
  scripts/sdks.sh
  once litellm in_venv "$target/litellm" 'litellm[proxy]==1.108.22'
fi
python3 benches/bench.py "$1" "$target" "${@:2}"
