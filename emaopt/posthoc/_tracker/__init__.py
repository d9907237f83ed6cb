"""The transformation that maintains the averages and the log that snapshots store."""
