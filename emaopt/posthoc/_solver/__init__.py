"""Finds the coefficients that reconstruct an average from stored terms."""
