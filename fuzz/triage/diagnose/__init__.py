"""Experiments on a shrunk failure, each within a budget, that say more than the failing case does."""
