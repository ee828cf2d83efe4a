"""What the tests and the benchmarks share: real servers, test models and the oracle."""
