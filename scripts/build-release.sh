#!/usr/bin/env bash
# Builds the release binary for one of Rust's targets, and prints its path: build-release.sh TRIPLE
# For Linux it is static, and so runs on any distribution.
set -euo pipefail
triple=$1
cd "$(dirname "$0")/.."
. scripts/common.sh
mkdir -p "$target"
target=$(cd "$target" && pwd)

# Where rustup can't fetch Arm's standard library, Debian's compiler is used with its own. They are only unpacked,
# since installing them would add an architecture to this machine.
unpack_debians_rust() {
  local root=$target/arm-rust libraries
  mkdir -p "$root/lists/partial" "$root/cache"
  local options=(-qq -o APT::Architectures::=arm64 -o APT::Architectures::=amd64 -o APT::Sandbox::User=root
    -o "Dir::State::Lists=$root/lists" -o "Dir::Cache=$root/cache")
  apt-get "${options[@]}" update || true
  depends() { apt-cache "${options[@]}" -q=0 depends "$1" | awk -v name="$2" '$1 == "Depends:" && $2 ~ name { print $2 }'; }
  libraries=$(depends libstd-rust-web-dev ^libstd-rust)
  (cd "$root/cache" && apt-get "${options[@]}" download rustc-web libstd-rust-web-dev{,:arm64} "$libraries" \
    "$(depends "$libraries" ^libllvm)" libz3-4 libedit2 libxml2)
  for package in "$root"/cache/*.deb; do dpkg --extract "$package" "$root"; done
  rm -rf "$root/lists" "$root/cache"
  # shellcheck disable=SC2016 # the variables are the wrapper's own
  printf '#!/bin/sh\nroot=${0%%/*}\nLD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu exec "$root/usr/bin/rustc" --sysroot "$root/usr" "$@"\n' >"$root/rustc"
  chmod +x "$root/rustc"
}

if [ "$triple" != "$(rustc --print host-tuple)" ]; then
  if [ "$triple" = aarch64-unknown-linux-gnu ]; then
    need aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu
    [ -e /usr/aarch64-linux-gnu/lib/libc.a ] || apt_install libc6-dev-arm64-cross
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    if ! rustup target add "$triple" 2>/dev/null; then
      once arm-rust unpack_debians_rust >&2
      export RUSTC=$target/arm-rust/rustc CARGO_TARGET_DIR=$target/arm
    fi
  else
    rustup target add "$triple"
  fi
fi
[[ $triple != *linux* ]] || export RUSTFLAGS="-Ctarget-feature=+crt-static"
cargo build --locked --release --target "$triple" "${@:2}"
echo "${CARGO_TARGET_DIR:-$target}/$triple/release/agentnode"
