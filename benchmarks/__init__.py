"""What `nox -s bench` measures. docs/benchmarks.md has the method."""
