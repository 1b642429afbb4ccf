"""The unit: what runs, whether it serves, and the next effect that it needs."""
