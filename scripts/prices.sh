#!/usr/bin/env bash
# Refreshes policies/prices.toml from the price lists in the newest litellm and genai-prices. Review the diff.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pip=(python3 -m pip --quiet --disable-pip-version-check)
# Only a file of data is read from litellm.
"${pip[@]}" download --no-deps --only-binary :all: --dest "$work" litellm
"${pip[@]}" install --only-binary :all: --no-warn-conflicts --target "$work/packages" genai-prices
PYTHONPATH=$work/packages python3 scripts/prices.py "$work"/litellm-*.whl
