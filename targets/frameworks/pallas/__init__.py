"""Pallas on a machine without a TPU: the interpreter, its checks, and the compiler."""
