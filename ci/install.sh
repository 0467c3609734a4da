#!/usr/bin/env bash
# Puts agentnode on a CI job's PATH, unless it is there: the archive at RELEASE_URL, checked against the SHA256SUMS
# beside it. Where there is no such release, as for a branch, it compiles this checkout.
set -euo pipefail
! command -v agentnode >/dev/null || exit 0

checkout=$(cd "$(dirname "$0")/.." && pwd)
prefix=$(mktemp -d "${RUNNER_TEMP:-/tmp}/agentnode.XXXXXX")
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$checkout/Cargo.toml")
machine=$(uname -m)
system=unknown-linux-gnu
[ "$(uname)" != Darwin ] || system=apple-darwin
archive=agentnode-$version-${machine/arm64/aarch64}-$system.tar.gz

cd "$prefix"
download() { curl --fail --silent --show-error --location --retry 3 --remote-name "$RELEASE_URL/$1"; }
if [ -n "${RELEASE_URL:-}" ] && download SHA256SUMS && sum=$(grep -F "  $archive" SHA256SUMS); then
  download "$archive"
  shasum --algorithm 256 --check --quiet <<<"$sum"
  tar -xzf "$archive" --strip-components 1
else
  echo "agentnode: no release has $archive, so it is compiled. Name a release's tag to save that time." >&2
  cargo install --locked --path "$checkout" --root "$prefix"
fi
echo "$prefix/bin" >>"${GITHUB_PATH:-/dev/stdout}"
