"""Batch normalization and its recalibration, independent of Linen and NNX."""
