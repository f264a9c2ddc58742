"""What benchmarks have in common. Nothing here is a benchmark."""
