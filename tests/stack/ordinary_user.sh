#!/usr/bin/env bash
# What a user with no daemon sees of the native engine. It needs `agentnode` on PATH, the pins `claude` and
# `codex`, and a scripted provider that corrects calc.py.
set -euo pipefail
cd "$(mktemp -d "$HOME/project.XXXXXX")"
git init --quiet
printf 'def add(a, b):\n    return a - b\n' >calc.py
git add .
git -c user.name=test -c user.email=test@localhost commit --quiet -m first

[ "$(id -u)" != 0 ] && ! docker info >/dev/null 2>&1 && echo "no root, no daemon"
agentnode sandbox status --image claude
for agent in claude codex; do
  agentnode run --agent "$agent" --receipt ../receipt.json --apply "fix the failing test" >/dev/null
  echo "$agent:" "$(grep -o '"engine": "[a-z]*' ../receipt.json)" "$(tail -n 1 calc.py | xargs)"
  git checkout --quiet calc.py
done

turn() { agentnode run --image claude "$@" || echo "status $?"; }
turn --memory 96m -- python3 -c 'b"x" * (20 << 20); print("fits", flush=True); b"x" * (400 << 20)'
turn --cpus 0.5 --pids 77 -- sh -c 'cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us pids.max pids/pids.max 2>/dev/null | cut -d" " -f1'
turn --workspace . -- sh -c 'mkdir -p left/closed ~/closed; touch left/closed/a ~/closed/a; chmod 0 left/closed ~/closed ~'
turn --workspace . -- ls

printf '[environment]\nbase = "claude"\nallow = []\nrun = ["useradd app && mkdir -m 0 /closed && echo built > /note && chown app /note"]\n' >../built.toml
agentnode run --policy ../built.toml -- cat /note
agentnode gc --all --unapplied >/dev/null
find ~/.agentnode/native/{containers,copies,trash} -mindepth 1
