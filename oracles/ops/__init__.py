"""The oracles of each family of ops. The files are named as in `core/ops`."""
