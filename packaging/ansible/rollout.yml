# The inventory's first device is the canary. A device that fails or cannot be reached ends the
# roll-out: no later batch is touched.
- name: Roll jetspec out
  hosts: jetsons
  become: true
  gather_facts: false
  serial: "{{ jetspec_batches | default([1]) }}"
  any_errors_fatal: true
  roles:
    - jetspec
