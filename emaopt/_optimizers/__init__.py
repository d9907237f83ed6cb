"""Optimizers that are built on moving averages of the gradient."""
