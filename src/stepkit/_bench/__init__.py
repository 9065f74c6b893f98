"""The comparisons behind `stepkit bench` and the benchmark suite."""
