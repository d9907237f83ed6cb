"""Writes and reads snapshots, groups them into histories, and prunes them."""
