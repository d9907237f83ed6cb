"""Reads checkpoints, computes weighted sums of their leaves, and writes the results."""
