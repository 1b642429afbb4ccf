argument_specs:
  main:
    short_description: Install jetspec, write its file, and wait for the outcome
    options:
      jetspec_version:
        type: str
        required: true
        description: The version in the package's file name.
      jetspec_config:
        type: str
        required: true
        description: The text of jetspec.toml.
      jetspec_package_dir:
        type: str
        description: The folder on the controller that holds jetspec_VERSION_ARCH.deb.
      jetspec_prompts:
        type: str
        description: A file on the controller, copied to /etc/jetspec/prompts.jsonl.
      jetspec_accepted_reasons:
        type: list
        elements: str
        description: The reasons that let the roll-out go on.
      jetspec_wait_minutes:
        type: int
        description: How long one device may take to settle.
      jetspec_search_on_canary:
        type: bool
        description: Give jetspec_config to the first device only, and its export to the others.
