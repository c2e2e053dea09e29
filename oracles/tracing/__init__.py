"""Bounds for a plain reference in PyTorch, JAX or numpy.

A front end records what the reference does as a `Graph` of a few primitives. Bounds, gradients and dead memory are all
worked out on that graph, so they are the same for every framework. docs/bounds.md states the rules.
"""
