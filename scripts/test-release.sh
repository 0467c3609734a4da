#!/usr/bin/env bash
# Installs from the packaged crate and from a git URL, by cargo and by pip, outside the checkout. It runs the main job
# with each binary, and the wheel's example. It takes the last commit, and builds without optimising.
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

install=(cargo install --quiet --locked --debug --target-dir "$target/installs")
"${install[@]}" --root from-crate --path agentnode-*/
"${install[@]}" --root from-git --git "file://$outside/clone"
WHEEL_PROFILE=dev CARGO_TARGET_DIR=$target/installs in_venv from-pip "git+file://$outside/clone"
rm -rf clone agentnode-*/
for root in from-crate from-git from-pip; do
  "$checkout/scripts/demo.sh" "$root/bin/agentnode" >log 2>&1 || { cat log >&2; exit 1; }
  echo "Installed $root: the agent mended the test."
done

mkdir project
cd project
# shellcheck disable=SC2016 # the backquotes are Markdown's
sed -n '/^```python/,/^```$/{/^```/d;p}' "$checkout/python/README.md" | ../from-pip/bin/python - | grep -x '0 42'
../from-pip/bin/agentnode discard
