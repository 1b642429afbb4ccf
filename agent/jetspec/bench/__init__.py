"""The workload, and timing it."""
