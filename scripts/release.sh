#!/usr/bin/env bash
# Builds an archive with the binary, shell completions and the docs, in FOLDER (default: target), and prints its path.
# CLUSTERCTL names a binary to pack in place of a fresh build.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
target="${CARGO_TARGET_DIR:-$root/target}"
output="${1:-$target}"

if [ -z "${CLUSTERCTL:-}" ]; then
  cargo build --release --locked --manifest-path "$root/Cargo.toml" --package clusterctl
  CLUSTERCTL="$target/release/clusterctl"
fi
name="bulkhead-$("$CLUSTERCTL" --version | cut -d' ' -f2)-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)"
stage="$(mktemp -d)"
trap 'rm -rf "$stage"' EXIT

share="$stage/$name/share"
mkdir -p "$stage/$name/bin" "$share"/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/bulkhead}
cp "$CLUSTERCTL" "$stage/$name/bin/clusterctl"
"$CLUSTERCTL" completions bash > "$share/bash-completion/completions/clusterctl"
"$CLUSTERCTL" completions zsh > "$share/zsh/site-functions/_clusterctl"
"$CLUSTERCTL" completions fish > "$share/fish/vendor_completions.d/clusterctl.fish"
cp -R "$root"/{README.md,CHANGELOG.md,LICENSE,cluster.toml,docs,examples} "$share/doc/bulkhead"

mkdir -p "$output"
tar -C "$stage" --owner=0 --group=0 -czf "$output/$name.tar.gz" "$name"
echo "$output/$name.tar.gz"
