"""The unit under systemd: reading it, and changing it through drop-ins."""
