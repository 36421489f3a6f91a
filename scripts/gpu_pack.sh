#!/usr/bin/env bash
# Packs the binary, the fixtures and gpu_run.py for a host with a card, but with no Rust and no network.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
name=bulkhead-gpu-check
limit_bytes=$((64 << 20))

cargo build --locked --release
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
mkdir -p "$folder/$name"/{scripts,tests}
cp "$target/release/clusterctl" "$folder/$name"
cp -r tests/{harness,reference} "$folder/$name/tests"
cp -P scripts/harness scripts/{gpu_run,load,torch_peer}.py "$folder/$name/scripts"
# Its wheel serves every Python 3.
python3 -m pip install --quiet --disable-pip-version-check --no-compile --target "$folder/$name/scripts" \
    "$(grep '^psutil==' scripts/requirements.txt)"
tar --create --gzip --file "$target/$name.tar.gz" --directory "$folder" "$name"

bytes=$(wc -c <"$target/$name.tar.gz")
echo "$target/$name.tar.gz: $((bytes >> 20)) MiB"
[ "$bytes" -lt "$limit_bytes" ]
