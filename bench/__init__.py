"""Benchmarks. `scripts/bench` runs them; docs/performance.md has the figures."""
