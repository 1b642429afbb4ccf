- name: Go on only with the canary's export
  ansible.builtin.fail:
    msg: The canary {{ jetspec_canary }} has exported nothing yet. It must be alone in the first batch.
  when: not jetspec_has_file and not ansible_check_mode

- name: Ask which version is installed
  ansible.builtin.command:
    argv: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", jetspec]
  register: jetspec_installed
  check_mode: false
  changed_when: false
  failed_when: false

- name: Install the package
  ansible.builtin.include_tasks: install.yml
  when: jetspec_installed.stdout != 'installed ' ~ jetspec_version

- name: Write the prompts
  ansible.builtin.copy:
    src: "{{ jetspec_prompts }}"
    dest: /etc/jetspec/prompts.jsonl
    owner: root
    group: root
    mode: "0600"
  diff: false
  when: jetspec_prompts | length > 0

- name: Validate and write the desired state
  ansible.builtin.copy:
    content: "{{ jetspec_file }}"
    dest: /etc/jetspec/jetspec.toml
    owner: root
    group: root
    mode: "0644"
    validate: /usr/bin/jetspec validate --config %s
  when: jetspec_has_file

- name: Run the agent and judge its outcome
  ansible.builtin.include_tasks: settle.yml
  when: not ansible_check_mode

# It only reads, so a check shows what the canary would pass on today.
- name: Export what the canary found
  ansible.builtin.command: /usr/bin/jetspec export
  register: jetspec_export
  check_mode: false
  changed_when: false
  failed_when: jetspec_export.rc != 0 and not ansible_check_mode
  when: jetspec_search_on_canary | bool and not jetspec_follows_canary
