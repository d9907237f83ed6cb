"""Pytree utilities: leaf classification, key paths, and matching of two trees."""
