#!/usr/bin/env bash
# Runs every lint and test. It needs Rust, a C++ compiler, OpenSSL and Python 3.11 or later, and fetches the rest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement scripts/requirements.txt
.venv/bin/python scripts/tools.py

cargo fmt --all --check
.venv/bin/ruff format --check .
.venv/bin/ruff check .
.venv/bin/mypy
.venv/bin/python scripts/import_cycles.py
.venv/bin/python scripts/plant_bugs.py --check
cargo clippy --locked --workspace --all-targets -- --deny warnings
cross="${CARGO_TARGET_DIR:-$PWD/target}/tools/cross"
if [ -d "$cross" ]; then
    RUSTC="$cross/bin/rustc" RUSTFLAGS="--deny warnings" cargo check --locked --target-dir "$cross/target" \
        --target aarch64-apple-darwin --package bulkhead-cpu --package bulkhead-platform
fi

cargo test --locked --workspace
# With the same packages as above, so that nothing is compiled twice.
cargo build --locked --workspace --all-targets
.venv/bin/pytest --quiet --numprocesses=2 --durations=25
