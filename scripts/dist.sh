#!/usr/bin/env bash
# Makes the release in target/dist: dist.sh [TRIPLE]...
# By default that is for this machine, and on x86-64 Linux for Arm too, whose binary is then run under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/common.sh

host=$(rustc --print host-tuple)
if [ $# = 0 ]; then
  set -- "$host"
  [ "$host" != x86_64-unknown-linux-gnu ] || set -- "$@" aarch64-unknown-linux-gnu
fi
rm -rf "$target/dist"
mkdir -p "$target/dist"
dist=$(cd "$target/dist" && pwd)
once wheel-builder in_venv "$target/wheel-builder" hatchling==1.33.0

for triple in "$@"; do
  binary=$(scripts/build-release.sh "$triple")
  machine=${triple%%-*}
  agentnode=("$binary")
  if [[ $triple = *linux* && $triple != "$host" ]]; then
    need "qemu-$machine:qemu-user"
    agentnode=("qemu-$machine" "$binary")
  fi
  version=$("${agentnode[@]}" --version)
  name=agentnode-${version##* }-$triple

  # Laid out as a prefix, so that it unpacks into ~/.local or /usr/local.
  prefix=$dist/$name
  mkdir -p "$prefix"/{bin,share/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/agentnode}}
  cp "$binary" "$prefix/bin/agentnode"
  "${agentnode[@]}" man >"$prefix/share/man/man1/agentnode.1"
  "${agentnode[@]}" completions bash >"$prefix/share/bash-completion/completions/agentnode"
  "${agentnode[@]}" completions zsh >"$prefix/share/zsh/site-functions/_agentnode"
  "${agentnode[@]}" completions fish >"$prefix/share/fish/vendor_completions.d/agentnode.fish"
  cp -r README.md LICENSE docs "$prefix/share/doc/agentnode"
  notices=$prefix/share/doc/agentnode/THIRD-PARTY-LICENSES
  python3 scripts/licences.py >"$notices"

  case $triple in
    # A static binary needs no C library, so one wheel serves both kinds of Linux.
    *linux*)
      platform=manylinux_2_17_$machine.musllinux_1_1_$machine owner=(--owner=0 --group=0 --numeric-owner)
      printf '\nThis binary holds the GNU C Library, under the LGPL, version 2.1 or later: https://sourceware.org/glibc/\n%s\n' \
        'To link it with another version of that, build it from its source with "make dist".' >>"$notices"
      ;;
    *) platform=macosx_11_0_${machine/aarch64/arm64} owner=(--uid 0 --gid 0) ;;
  esac
  WHEEL_BINARY=$binary WHEEL_PLATFORM=$platform WHEEL_NOTICES=$notices \
    "$target/wheel-builder/bin/hatchling" build --target wheel --directory "$dist" >/dev/null
  tar "${owner[@]}" -czf "$prefix.tar.gz" -C "$dist" "$name"
  rm -r "$prefix"
done

cd "$dist"
shasum --algorithm 256 agentnode* | tee SHA256SUMS
