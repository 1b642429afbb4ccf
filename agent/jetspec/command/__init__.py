"""Find vLLM's arguments in a unit's command line, and change them. No I/O happens here."""
