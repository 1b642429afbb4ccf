"""The TOML file and the files that it names: their model, and reading them."""
