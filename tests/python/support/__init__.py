"""What the tests and the benchmarks share. Nothing here needs PyTorch."""
