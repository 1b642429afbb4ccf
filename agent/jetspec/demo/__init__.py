"""A simulated vLLM, and a child process standing in for systemd."""
