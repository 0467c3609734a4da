#!/usr/bin/env bash
# Builds the release binary for one of Rust's targets, and prints its path: build-release.sh TRIPLE
# For Linux it is static, and so runs on any distribution.
set -euo pipefail
triple=$1
cd "$(dirname "$0")/.."
. scripts/common.sh
mkdir -p "$target"
target=$(cd "$target" && pwd)

if [ "$triple" != "$(rustc --print host-tuple)" ]; then
  if [ "$triple" = aarch64-unknown-linux-gnu ]; then
    need aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu
    [ -e /usr/aarch64-linux-gnu/lib/libc.a ] || apt_install libc6-dev-arm64-cross
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
  fi
  rustup target add "$triple" >&2
fi
[[ $triple != *linux* ]] || export RUSTFLAGS="-Ctarget-feature=+crt-static"
cargo build --locked --release --target "$triple" "${@:2}"
echo "$target/$triple/release/agentnode"
