#!/usr/bin/env bash
# Every linter, on all the code.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

need shellcheck:shellcheck
linters=$target/linters
if [ ! -x "$linters/bin/mypy" ]; then
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  python3 -m venv "$linters"
  "$linters/bin/pip" install --quiet ruff==0.17.8 mypy==2.5.0
fi

PATH=$PATH:$target/actionlint/bin
if ! have actionlint && have micromamba; then
  micromamba create -q -y -p "$(realpath "$target")/actionlint" -c conda-forge actionlint=1.7.12
fi
if have actionlint; then
  # The example's `uses: ./` makes it read the action too.
  actionlint ci/github.yml .github/workflows/*.yml
else
  echo "The action was not checked: install actionlint, or micromamba to fetch it." >&2
fi

cargo fmt --check
rustfmt --check --edition 2024 fuzz/target.rs
python3 scripts/licences.py >/dev/null
cargo clippy --locked --all-targets -- --deny warnings
cargo clippy --locked --no-default-features -- --deny warnings
"$linters/bin/ruff" check --no-cache .
"$linters/bin/ruff" format --no-cache --check benches images python scripts src tests
"$linters/bin/mypy" --strict --ignore-missing-imports --cache-dir "$linters/cache" benches images scripts src tests/stack
# The adapters are held to their frameworks' own types.
scripts/sdks.sh
"$linters/bin/mypy" --strict --python-executable "$target/python/bin/python" --cache-dir "$linters/python-cache" \
  python/agentnode_sandbox python/build_hook.py
shellcheck --external-sources .ci/run ci/*.sh scripts/*.sh images/*.sh python/*.sh tests/stack/*.sh
