"""The command line."""

from tilefuzz.fuzz.cli.app import main

__all__ = ["main"]
