"""What the core remembers, what it is told, and what it may ask for."""
