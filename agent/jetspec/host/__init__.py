"""systemd, the board, model caches and durable files."""
