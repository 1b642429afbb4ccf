"""A run: which candidates to try, their trials, and which command to keep."""
