"""Oracles for Native Sparse Attention."""
