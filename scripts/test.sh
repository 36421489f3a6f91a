#!/usr/bin/env bash
# Runs every lint and test. It needs Rust, a C++ compiler, OpenSSL and Python 3.11 or later, and fetches the rest.
set -euo pipefail
cd "$(dirname "$0")/.."

# The build goes on beside the downloads.
cargo build --locked --workspace --all-targets --quiet &
build=$!

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement scripts/requirements.txt
.venv/bin/python scripts/tools.py

cargo fmt --all --check
.venv/bin/ruff format --check .
.venv/bin/ruff check .
.venv/bin/mypy
.venv/bin/python scripts/import_cycles.py
.venv/bin/python scripts/plant_bugs.py --check
wait $build
cargo clippy --locked --workspace --all-targets -- --deny warnings
cross="${CARGO_TARGET_DIR:-$PWD/target}/tools/cross"
if [ -d "$cross" ]; then
    RUSTC="$cross/bin/rustc" RUSTFLAGS="--deny warnings" cargo check --locked --target-dir "$cross/target" \
        --target aarch64-apple-darwin --package bulkhead-cpu --package bulkhead-platform
fi

cargo test --locked --workspace --no-run --quiet
# Rust's tests take the processor time that the others leave while they wait.
rust_log=$(mktemp)
trap 'rm -f "$rust_log"' EXIT
nice -n 19 cargo test --locked --workspace >"$rust_log" 2>&1 &
rust_tests=$!
status=0
.venv/bin/pytest --quiet --numprocesses=2 --durations=25 || status=$?
if wait $rust_tests; then
    echo "$(grep -c '[.] ok$' "$rust_log") of Rust's tests passed"
else
    status=1
    cat "$rust_log"
fi
exit $status
