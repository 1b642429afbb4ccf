- name: Start the agent
  ansible.builtin.systemd:
    name: jetspec.service
    state: started
    enabled: true

# A minute at a time, so that no connection has to stay open through a run of hours.
- name: Wait until the agent has settled
  ansible.builtin.command: /usr/bin/jetspec wait --json --timeout 60
  register: jetspec_wait
  until: jetspec_wait.rc != 3
  retries: "{{ jetspec_wait_minutes }}"
  delay: 1
  changed_when: false
  failed_when: jetspec_wait.rc not in [0, 1, 2]

- name: Keep its status
  ansible.builtin.set_fact:
    jetspec_status: "{{ jetspec_wait.stdout | from_json }}"

- name: Go on only for an accepted reason
  ansible.builtin.assert:
    that: jetspec_status.reason in jetspec_accepted_reasons
    success_msg: "{{ jetspec_status.reason }}: {{ jetspec_status.message }}"
    fail_msg: "{{ jetspec_status.reason }}: {{ jetspec_status.message }} {{ jetspec_status.hint or '' }}"
