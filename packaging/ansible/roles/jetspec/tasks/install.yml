- name: Say what a real run would install
  ansible.builtin.debug:
    msg: jetspec {{ jetspec_version }} would be installed.
  changed_when: true
  when: ansible_check_mode

- name: Install from the controller's file
  when: not ansible_check_mode
  block:
    - name: Ask for the architecture
      ansible.builtin.command: dpkg --print-architecture
      register: jetspec_architecture
      changed_when: false

    - name: Make a folder for the package
      ansible.builtin.tempfile:
        state: directory
      register: jetspec_upload

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ jetspec_package_dir }}/jetspec_{{ jetspec_version }}_{{ jetspec_architecture.stdout }}.deb"
        dest: "{{ jetspec_upload.path }}/jetspec.deb"
        mode: "0644"

    - name: Install it
      ansible.builtin.apt:
        deb: "{{ jetspec_upload.path }}/jetspec.deb"
  always:
    - name: Remove the copy
      ansible.builtin.file:
        path: "{{ jetspec_upload.path }}"
        state: absent
      when: jetspec_upload.path is defined
