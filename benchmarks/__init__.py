"""Times kvcanary beside SGLang. Run `python -m benchmarks --help`."""
