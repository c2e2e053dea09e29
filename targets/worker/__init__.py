"""The processes in which kernels and references run, and the memory and messages that they share with the fuzzer."""
