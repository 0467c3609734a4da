#!/usr/bin/env bash
# The main job with no key: real Claude Code fixes a test, and a script plays the model.
# Usage: demo.sh AGENTNODE
set -euo pipefail
PATH=$(cd "$(dirname "$1")" && pwd):$PATH
provider=$(cd "$(dirname "$0")/.." && pwd)/tests/stack/scripted_provider.py
scratch=$(mktemp -d)
project=$scratch/project
mkdir "$project"

export ANTHROPIC_API_KEY=demo-key-that-stays-on-the-host PYTHONDONTWRITEBYTECODE=1
mkfifo "$scratch/address"
python3 "$provider" --key-from=ANTHROPIC_API_KEY --run="sed -i 's/a - b/a + b/' calc.py && python3 -m unittest" \
  --say='add() subtracted its arguments. I corrected it, and the test passes.' >"$scratch/address" &
serving=$!

finish() {
  (cd "$project" && agentnode discard) >/dev/null 2>&1 || true
  kill "$serving"
  rm -rf "$scratch"
}
trap finish EXIT

show() {
  printf '\n$ %s\n' "$1"
  bash -c "$1" </dev/null
}

exec 3<"$scratch/address"
read -r ANTHROPIC_BASE_URL <&3
export ANTHROPIC_BASE_URL

cd "$project"
printf 'def add(a, b):\n    return a - b\n' >calc.py
cat >test_calc.py <<'PYTHON'
import unittest

from calc import add


class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
PYTHON
echo __pycache__/ >.gitignore
git init --quiet
git add .
git -c user.name=demo -c user.email=demo@localhost -c commit.gpgsign=false commit --quiet -m 'Add calc'

show 'python3 -m unittest 2>&1 | tail -n 1'
show 'agentnode run --agent claude --budget 2 "fix the failing test"'
show 'agentnode diff'
show 'agentnode apply'
show 'python3 -m unittest'
show 'agentnode run --provider anthropic --quiet -- printenv ANTHROPIC_API_KEY'
