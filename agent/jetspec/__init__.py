"""Moves a vLLM service to the state in a TOML file, and keeps only what is proven faster."""

__version__ = "0.3.0"
