#!/usr/bin/env bash
# Gives the native engine the images that images.sh built on Docker, under the same IDs: import-images.sh AGENTNODE
set -euo pipefail
agentnode=$1

pinned=$(python3 -c 'import json, sys
pins = json.load(sys.stdin)["pins"]
names = "base", "claude", "codex", "aider", "mini", "openhands", "vibe"
print(*(pins[name]["image"] for name in names if name in pins))' <"$AGENTNODE_CONFIG/images.json")
others=$(docker images --quiet --no-trunc --filter reference=agentnode-awkward --filter reference=agentnode-clients)
for image in $pinned $others; do
  [ ! -e "$AGENTNODE_CONFIG/native/images/${image#sha256:}" ] || continue
  docker save "$image" | "$agentnode" sandbox import - --as imported >/dev/null
  "$agentnode" sandbox remove imported >/dev/null
done
