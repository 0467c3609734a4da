#!/usr/bin/env bash
# Runs each fuzz target, or those named, for FUZZ_SECONDS, and prints how many inputs it tried: fuzz.sh [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

need c++:build-essential
target=$(realpath -m "$target")
PATH=$PATH:$target/cargo-fuzz/bin
have cargo-fuzz || cargo install --locked --debug --root "$target/cargo-fuzz" cargo-fuzz
cp fuzz/manifest.toml fuzz/Cargo.toml
# The same versions as the product.
cp Cargo.lock fuzz/
# The code is safe Rust, so it needs no sanitizer, and so no nightly compiler.
options=(--dev --sanitizer none --target-dir "$target/fuzz")
cargo fuzz build "${options[@]}"
[ $# != 0 ] || mapfile -t all < <(cargo fuzz list)
[ ! -d /dev/shm ] || export TMPDIR=/dev/shm

for name in "$@" "${all[@]}"; do
  export CORPUS=$target/fuzz/corpus/$name
  mkdir -p "$CORPUS"
  log=$target/fuzz/$name.log
  "$target/fuzz/$(rustc --print host-tuple)/debug/$name" "$CORPUS" -max_total_time="${FUZZ_SECONDS:-300}" -timeout=10 -rss_limit_mb=512 \
    -artifact_prefix="$target/fuzz/$name-" 2>"$log" || { tail -n 40 "$log" >&2; exit 1; }
  echo "$name: $(tail -n 1 "$log")"
done
