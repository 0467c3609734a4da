#!/usr/bin/env bash
# One turn as a CI step. The inputs are INPUT_* variables; docs/guides/ci.md lists them.
set -euo pipefail

: "${INPUT_PROMPT:?the prompt is empty; say what the agent should do}"
agent=${INPUT_AGENT:-claude}
results=${INPUT_RESULTS:-$(mktemp -d "${RUNNER_TEMP:-/tmp}/agentnode-results.XXXXXX")}
mkdir -p "$results"

# With a state directory of its own, all that the job makes on the engine can be told from other jobs'.
usual=${AGENTNODE_CONFIG:-$HOME/.agentnode}
[[ $usual != *.json ]] || usual=$(dirname "$usual")
AGENTNODE_CONFIG=$(mktemp -d "${RUNNER_TEMP:-/tmp}/agentnode-state.XXXXXX")
export AGENTNODE_CONFIG CI=true
trap 'agentnode gc --all --unapplied >/dev/null || true; rm -rf "$AGENTNODE_CONFIG"' EXIT
for kept in policy.toml policies agents images.json config.json approvals.json machine_key; do
  [ ! -e "$usual/$kept" ] || cp -RL "$usual/$kept" "$AGENTNODE_CONFIG"
done
[ -z "${INPUT_SIGNING_KEY:-}" ] || printf '%s\n' "$INPUT_SIGNING_KEY" >"$AGENTNODE_CONFIG/machine_key"
key=$(agentnode receipt key)

options=("--agent=$agent" "--policy=${INPUT_POLICY:-ci}")
# A default must not widen a policy that the user named.
[ -n "${INPUT_POLICY:-}" ] || : "${INPUT_BUDGET:=5}"
[ -z "${INPUT_BUDGET:-}" ] || options+=("--budget=$INPUT_BUDGET")
[ -z "${INPUT_DIRECTORY:-}" ] || options+=("--workspace=$INPUT_DIRECTORY")
IFS=$', \t\r\n' read -rd '' -a hosts <<<"${INPUT_ALLOW:-}" || true
for host in "${hosts[@]}"; do
  [ -z "$host" ] || options+=("--allow=$host")
done
[ -z "${INPUT_CHECK:-}" ] || options+=("--check=$INPUT_CHECK")
[ -z "${INPUT_ATTEMPTS:-}" ] || options+=("--attempts=$INPUT_ATTEMPTS")
while IFS=$' \t\r' read -r pattern; do
  [ -z "$pattern" ] || options+=("--protect=$pattern")
done <<<"${INPUT_PROTECT:-}"
if [ -n "${INPUT_IMAGE:-}" ]; then
  [[ $INPUT_IMAGE != *@sha256:* ]] || agentnode sandbox pull -- "$INPUT_IMAGE"
  options+=("--image=$INPUT_IMAGE")
else
  IFS=', ' read -ra agents <<<"$agent"
  for one in "${agents[@]}"; do
    grep -qsF -- "\"$one\":" "$AGENTNODE_CONFIG/images.json" || agentnode sandbox build -- "$one"
  done
fi

# The space keeps a prompt that starts with a dash from being an option.
status=0
agentnode run "${options[@]}" --id=job "--patch=$results/changes.patch" "--receipt=$results/receipt.json" \
  " $INPUT_PROMPT" </dev/null | tee "$results/answer.txt" || status=$?
main=$(agentnode receipt show --outputs -- "$results/receipt.json" | sed -n 's/^turn=//p')

for pending in "$AGENTNODE_CONFIG"/pending/*/; do
  turn=$(basename "$pending")
  [[ -d $pending && $turn != "$main" ]] || continue
  agentnode diff --binary "$turn" >"$results/hand-off-$turn.patch"
  echo "agentnode: the changes of turn $turn, which the agent called, are in $results/hand-off-$turn.patch" >&2
done
agentnode diff --stat "$main" >"$AGENTNODE_CONFIG/files" 2>/dev/null || true
{
  agentnode receipt show --outputs -- "$results/receipt.json"
  printf 'key=%s\nresults=%s\n' "$key" "$results"
} | tee "$results/outputs.env" >>"${GITHUB_OUTPUT:-/dev/null}"
agentnode receipt show --markdown "--quote=$AGENTNODE_CONFIG/files" "--quote=$results/answer.txt" -- "$results/receipt.json" |
  tee "$results/summary.md" >>"${GITHUB_STEP_SUMMARY:-/dev/null}"
exit "$status"
