"""The ranks of `python -m mooncake bench`. The `mooncake` command runs the benchmark and starts them."""
