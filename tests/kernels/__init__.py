"""Model-written sample kernels, sound and faulty, that the tests and benchmarks fuzz."""
