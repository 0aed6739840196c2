"""Speed and memory of sdpa_ext beside its peers. Run `python -m benchmarks --help`."""
