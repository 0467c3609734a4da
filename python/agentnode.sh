#!/bin/sh
# The wheel's `agentnode`. The binary is beside it, or beside the file that it links to.
binary=${0%/*}/agentnode-sandbox
[ -x "$binary" ] || binary=$(dirname "$(readlink -f "$0")")/agentnode-sandbox
exec "$binary" "$@"
