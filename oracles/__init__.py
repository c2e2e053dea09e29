"""What is right: float64 references, each with a bound on the error of sound arithmetic."""

from tilefuzz.oracles.check import assert_correct

__all__ = ["assert_correct"]
