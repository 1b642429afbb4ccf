jetsons:
  hosts:
    canary.example.org:
    second.example.org:
    third.example.org:
  vars:
    jetspec_version: 0.3.0
    jetspec_search_on_canary: true
    jetspec_config: |
      [speculation]
      enabled = true
