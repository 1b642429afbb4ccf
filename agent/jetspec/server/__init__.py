"""Talking to vLLM, and reading its failures."""
