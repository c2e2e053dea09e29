"""Calling a kernel on a case, and judging the result."""
