#!/usr/bin/env bash
# Uses every stored format once, and keeps the result as a fixture: write_state.sh AGENTNODE PINS tests/fixtures/state-VERSION
# Run it under `unshare --mount` for a release that changes a format. An earlier fixture is never written again.
# shellcheck disable=SC2016 # the variables in single quotes are a turn's own
set -euo pipefail
agentnode=$(realpath "$1") fixture=$(realpath -m "$3") stack=$(realpath "$(dirname "$0")")
mount -t tmpfs none /mnt
mkdir -p /mnt/state/{policies,agents} /mnt/project/{otter,planner,courier}/src /mnt/volumes
cp "$2" /mnt/state/images.json
cd /mnt/project
python3 "$stack/scripted_provider.py" --port 29900 >/dev/null &
provider=$!
trap 'kill $provider' EXIT
an() {
  env -i PATH="$PATH" HOME=/mnt AGENTNODE_CONFIG=/mnt/state AGENTNODE_WARM=0 ANTHROPIC_BASE_URL=http://127.0.0.1:29900 "$agentnode" "$@"
}
field() {
  python3 -c "import json, sys; print(json.load(sys.stdin)$1)"
}

for name in file doomed script merged; do printf 'old\n' >"$name"; done
seq 9 >>merged
printf 'version = 1\n[limits]\npids = 400\n' >../state/policy.toml
printf 'version = 1\ndescription = "A profile"\nextends = "review"\n' >../state/policies/mine.toml
printf 'version = 1\nimage = "base"\nprovider = "anthropic"\ncommand = ["echo"]\n' >../state/agents/parrot.toml
manifest="manifest_version: '0.2'\nversion: 1.0.0\nentrypoint: toy\npackage_id"
printf '%b: otter\n' "$manifest" >otter/agentnode.yaml
printf '%b: planner\npackage_type: agent\nagent: {goal: go, tool_access: {allowed_packages: [otter]}}\n' "$manifest" >planner/agentnode.yaml
printf '%b: courier\nenv_requirements: [{name: PARCEL_TOKEN}]\npermissions: {network: {level: restricted, allowed_domains: [a.test]}}\n' \
  "$manifest" >courier/agentnode.yaml
echo 'def run(): return "stored"' | tee otter/src/toy.py >courier/src/toy.py
echo 'def run(context): return context.run_tool("otter").result' >planner/src/toy.py
git init -q -b main && git add file doomed script merged && git -c user.name=test -c user.email=test@localhost commit -qm first

an config set permissions.code_execution deny
an guard set delete deny --tool otter/run
echo not-a-real-key | an auth set anthropic
echo not-a-real-token | an auth set parcel_token
an key new
an trust add "$(an key show)" --name friend
an install ./otter --trust verified --yes
an install ./planner --trust verified --yes
an pack ./courier --sign --output courier.tar.gz
an install courier.tar.gz --yes
an mcp grant courier --lifetime forever
an config set permissions.network deny
an run planner --input '{}'
an trigger add nightly --cron @daily --agent parrot --prompt look
an trigger arm nightly
an run --id spent --provider anthropic --budget 1 -- sh -c \
  'curl -s $ANTHROPIC_BASE_URL/v1/messages -d "{\"model\": \"claude-haiku-4-5\", \"max_tokens\": 99, \"messages\": []}"'
an run --id edited --workspace . -- sh -c 'echo new >file && git commit -qam second'
an run --id untidy --workspace . --patch ../untidy.patch -- sh -c \
  'rm doomed; chmod +x script; ln -s file link; mkdir -p "a b"; printf "\0\377" >"a b/é"; sed -i s/old/theirs/ merged'
an run --id refused --image a:tag -- true || true
an run --session kept --workspace . --env WORD=lasting -- sh -c 'echo first >made; echo note >~/note'
an run --detach --id detached -- echo from the background
an run --id asked --ask localhost:29901 -- sh -c 'curl -s localhost:29901 || true' &
asking=$!
until question=$(an approvals list --json | field '["waiting"][0]["id"]' 2>/dev/null); do
  kill -0 "$asking" && sleep 0.2 || exit
done
an approvals allow "$question" --for 30d
wait "$asking"
echo '{"command": ["true"]}' >tasks.jsonl
an batch tasks.jsonl
an attach detached </dev/null || true
sleep 2

# A session's files are on the engine.
base=$(field '["pins"]["base"]["image"]' <../state/images.json)
for part in workspace home; do
  volume=agentnode-session-$(field '["id"]' <../state/sessions/kept/session.json)-$part
  docker run --rm --network none --volume "$volume:/volume:ro" "$base" tar -C /volume -c . >"../volumes/$volume.tar"
done

mkdir "$fixture"
tar -C /mnt --owner=0 --group=0 --exclude=.git/hooks --exclude=engine.json --exclude=locks --exclude=owner \
  -czf "$fixture/files.tar.gz" state project volumes untidy.patch
date -u +%Y-%m >"$fixture/month"
an collect kept
for slug in planner otter courier; do an remove "$slug" --yes; done
an gc --all --unapplied
