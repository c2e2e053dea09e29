"""Choosing cases: their sizes, dtypes and options."""
