"""Migrates the contents of one optimizer state to another."""
