"""Finding vLLM's arguments in a command line and changing them, with no I/O."""
