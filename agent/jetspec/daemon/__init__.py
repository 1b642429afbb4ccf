"""The shell round the core: watch, act, notify."""
