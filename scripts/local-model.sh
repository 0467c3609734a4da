#!/usr/bin/env bash
# A real model answers through the broker, and the receipt has the server's own counts.
# Usage: local-model.sh AGENTNODE. Needs micromamba, and downloads about 1.2 GB once.
set -euo pipefail
agentnode=$1
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
model=$target/smollm2.gguf
scratch=$(mktemp -d)

[ -x "$target/llama/bin/llama-server" ] || micromamba create -q -y -p "$(realpath "$target")/llama" -c conda-forge 'llama.cpp=*=cpu*'
if [ ! -f "$model" ]; then
  python3 -m venv "$scratch/venv"
  "$scratch/venv/bin/pip" install --quiet gguf==0.19.0 huggingface_hub
  "$scratch/venv/bin/python" tests/stack/to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct "$model.part"
  mv "$model.part" "$model"
fi

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$target/llama/bin/llama-server" --model "$model" --host 127.0.0.1 --port "$port" --api-key local-fake-key >"$scratch/log" 2>&1 &
server=$!
trap 'kill "$server"; rm -rf "$scratch"' EXIT
curl --silent --fail --noproxy '*' --retry 30 --retry-all-errors --retry-delay 1 --output /dev/null "http://127.0.0.1:$port/health"

export OPENAI_BASE_URL=http://127.0.0.1:$port/v1 OPENAI_API_KEY=local-fake-key
"$agentnode" config set llm.prices.smollm2 '{"input": 1, "output": 2}'
"$agentnode" run --provider openai --budget 0.001 --receipt "$scratch/receipt" -- python3 -c '
import json, os, urllib.request
question = {"role": "user", "content": "What is the capital of France?"}
body = {"model": "smollm2", "stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "messages": [question]}
print(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode()).read().decode())
' </dev/null >"$scratch/reply"

python3 - "$scratch" <<'PYTHON'
import json, sys
events = [json.loads(line[6:]) for line in open(sys.argv[1] + "/reply") if line.startswith("data: {")]
said = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
usage, metered = events[-1]["usage"], json.load(open(sys.argv[1] + "/receipt"))["model"]
print(said, usage, metered, sep="\n")
assert "Paris" in said
assert metered["input_tokens"] + metered["cache_read_tokens"] == usage["prompt_tokens"]
assert metered["output_tokens"] == usage["completion_tokens"]
assert round(metered["cost_usd"] * 1e6) == usage["prompt_tokens"] + 2 * usage["completion_tokens"]
PYTHON
