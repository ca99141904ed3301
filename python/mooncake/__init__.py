"""Collective communication and expert parallelism. Import `mooncake.pg` for the PyTorch backends."""
