"""The library of the end-to-end tests. `scripts/harness` is a link to it, for the benchmarks."""
