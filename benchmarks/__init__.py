"""Speed and quality beside other libraries. docs/benchmarks.md has the commands."""
