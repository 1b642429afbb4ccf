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
    content: "{{ jetspec_config }}"
    dest: /etc/jetspec/jetspec.toml
    owner: root
    group: root
    mode: "0644"
    validate: /usr/bin/jetspec validate --config %s

- name: Run the agent and judge its outcome
  ansible.builtin.include_tasks: settle.yml
  when: not ansible_check_mode
