"""A bound for a plain PyTorch reference, derived by following the ATen calls that it makes.

docs/bounds.md states the rules.
"""
