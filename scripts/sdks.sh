#!/usr/bin/env bash
# Unpacks the providers' official SDKs for the base image's Python. A test copies them into a turn.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

sdks=${CARGO_TARGET_DIR:-target}/sdks
[ ! -d "$sdks" ] || exit 0
python3 -m pip --version >/dev/null 2>&1 || apt_install python3-pip
rm -rf "$sdks.part"
python3 -m pip install --quiet --no-compile --no-warn-conflicts --python-version 3.11 --only-binary :all: --target "$sdks.part" \
  anthropic==2.25.0 openai==3.76.1 google-genai==3.12.0
mv "$sdks.part" "$sdks"
