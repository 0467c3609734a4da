#!/usr/bin/env bash
# Installs from the packaged crate and from a git URL, outside the checkout, and runs the main job with each binary.
# It takes the last commit. Options, such as --debug, go to `cargo install`.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

checkout=$PWD target=$(realpath -m "$target")
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
git clone --quiet . "$outside/clone"
cd "$outside"
cargo package --quiet --locked --no-verify --manifest-path clone/Cargo.toml --target-dir packed
tar -xzf packed/package/agentnode-*.crate

install=(cargo install --quiet --locked --target-dir "$target/installs" "$@")
"${install[@]}" --root from-crate --path agentnode-*/
"${install[@]}" --root from-git --git "file://$outside/clone"
rm -rf clone agentnode-*/
for root in from-crate from-git; do
  "$checkout/scripts/demo.sh" "$root/bin/agentnode" >log 2>&1 || { cat log >&2; exit 1; }
  echo "Installed $root: the agent mended the test."
done
