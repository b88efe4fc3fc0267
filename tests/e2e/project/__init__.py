"""The docs' examples, the benchmarks and the test set-up itself."""
