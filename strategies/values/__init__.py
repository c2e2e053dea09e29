"""Tensor values that several ops share."""
