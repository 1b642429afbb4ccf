"""Reading the TOML file and the prompts file."""
