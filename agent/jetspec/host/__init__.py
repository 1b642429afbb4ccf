"""The device: systemd, models, the board and durable files."""
