"""The benchmarks: `python -m bench --help`. Each part is a module with `measure(options)`."""
