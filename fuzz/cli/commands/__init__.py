"""The work behind each command. Each returns the exit status."""

CLEAN, FINDING, PROBLEM, INTERRUPTED = 0, 1, 2, 130
