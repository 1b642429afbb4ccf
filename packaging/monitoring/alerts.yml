# Prometheus alert rules for jetspec's metrics, as node_exporter's textfile collector serves them.
groups:
  - name: jetspec
    rules:
      # A dead agent's file is still served. Asking whether it changes needs no agreement between
      # clocks, and a Jetson's is often wrong.
      - alert: JetspecAgentDead
        expr: changes(jetspec_updated_timestamp_seconds[3m]) == 0 and jetspec_updated_timestamp_seconds
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: jetspec on {{ $labels.instance }} has stopped writing its status.
          hint: Its other metrics are stale. See `systemctl status jetspec`.

      # The file is in /run, so an agent that does not come back from a reboot leaves none.
      - alert: JetspecAgentMissing
        expr: (max_over_time(jetspec_health[1d]) unless jetspec_health) and on (job, instance) up == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is up, but its jetspec metrics have gone."
          hint: See `systemctl status jetspec`.

      - alert: JetspecVllmDown
        expr: jetspec_health == 2
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: vLLM on {{ $labels.instance }} is down, and not for a planned restart.
          hint: "`jetspec status` says why."

      - alert: JetspecNotAsAsked
        expr: jetspec_status_info{phase="settled"} and ignoring (phase, reason) jetspec_health == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "vLLM on {{ $labels.instance }} serves, but not as asked: {{ $labels.reason }}."
          hint: "`jetspec status` has the figures and what to do."

      # It also fires with on_regression = "warn", and while going back waits for the window.
      - alert: JetspecRegressed
        expr: jetspec_regressed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Speculation on {{ $labels.instance }} has stopped paying on live traffic.
          hint: "`jetspec status` has the figures, and says whether it still runs."

      # Waiting for a hook or the restart window is what was asked for, however long it takes.
      - alert: JetspecNotSettling
        expr: max without (phase, reason) (jetspec_status_info{phase!~"settled|paused|stopped", reason!~"Deferred|OutsideWindow"})
        for: 26h
        labels:
          severity: warning
        annotations:
          summary: jetspec on {{ $labels.instance }} has not settled for over a day.
          hint: "`jetspec status` says what it waits for."

      # jetspec itself drops a command only for three deaths within an hour.
      - alert: JetspecKeptCommandDies
        expr: jetspec_kept_deaths >= 3
        labels:
          severity: warning
        annotations:
          summary: vLLM on {{ $labels.instance }} has died {{ $value }} times in 7 days.
          hint: "`jetspec history` has the cause of each."

      # Twice what one run may spend by default.
      - alert: JetspecManyRestarts
        expr: increase(jetspec_restarts_total[6h]) > 12
        labels:
          severity: warning
        annotations:
          summary: jetspec has restarted vLLM on {{ $labels.instance }} over 12 times in 6 hours.
          hint: "`jetspec history` lists the runs. Does something keep changing the file or the unit?"
