# jetspec_version and jetspec_config have no default. meta/argument_specs.yml explains each variable.
jetspec_package_dir: "{{ playbook_dir }}/../../dist"
jetspec_prompts: ""
jetspec_accepted_reasons: [Observing, Applied, Passed]
jetspec_wait_minutes: 180
jetspec_search_on_canary: false
