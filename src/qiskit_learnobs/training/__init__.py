"""Losses, optimisers and the three solvers."""
