#!/usr/bin/env bash
# Packs a binary with its completions, manual and licences, beside a checksum: dist.sh AGENTNODE
set -euo pipefail
agentnode=$(realpath "$1")
cd "$(dirname "$0")/.."
. scripts/common.sh

version=$("$agentnode" --version)
name=agentnode-${version##* }-$(rustc --print host-tuple)
rm -rf "$target/dist"
# Laid out as a prefix, so that it unpacks into ~/.local or /usr/local.
prefix=$target/dist/$name
mkdir -p "$prefix"/{bin,share/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/agentnode}}
cp "$agentnode" "$prefix/bin/agentnode"
"$agentnode" man >"$prefix/share/man/man1/agentnode.1"
"$agentnode" completions bash >"$prefix/share/bash-completion/completions/agentnode"
"$agentnode" completions zsh >"$prefix/share/zsh/site-functions/_agentnode"
"$agentnode" completions fish >"$prefix/share/fish/vendor_completions.d/agentnode.fish"
cp -r README.md LICENSE docs "$prefix/share/doc/agentnode"
python3 scripts/licences.py >"$prefix/share/doc/agentnode/THIRD-PARTY-LICENSES"

cd "$target/dist"
tar --owner=0 --group=0 --numeric-owner -czf "$name.tar.gz" "$name"
rm -r "$name"
sha256sum "$name.tar.gz" | tee SHA256SUMS
