"""What the benchmarks share: data, rivals, timing and tables."""
