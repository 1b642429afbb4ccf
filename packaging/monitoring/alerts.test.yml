# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a dead agent fires; a live one with a clock years behind does not
    interval: 1m
    input_series:
      - series: jetspec_updated_timestamp_seconds{job="node", instance="dead"}
        values: 1798171200+60x10 1798171800x20
      - series: jetspec_updated_timestamp_seconds{job="node", instance="wrong-clock"}
        values: -900000000+60x30
    alert_rule_test:
      - {alertname: JetspecAgentDead, eval_time: 13m, exp_alerts: []}
      - alertname: JetspecAgentDead
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: node, instance: dead}
            exp_annotations:
              summary: jetspec on dead has stopped writing its status.
              hint: Its other metrics are stale. See `systemctl status jetspec`.

  - name: a regression fires, even at health 0
    interval: 1m
    input_series:
      - {series: 'jetspec_regressed{job="node", instance="slow"}', values: 0x5 1x10}
      - {series: 'jetspec_regressed{job="node", instance="fine"}', values: 0x15}
    alert_rule_test:
      - {alertname: JetspecRegressed, eval_time: 9m, exp_alerts: []}
      - alertname: JetspecRegressed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: node, instance: slow}
            exp_annotations:
              summary: Speculation on slow has stopped paying on live traffic.
              hint: "`jetspec status` has the figures, and says whether it still runs."

  - name: vanished metrics fire, unless the whole device is down
    interval: 1m
    input_series:
      - {series: 'jetspec_health{job="node", instance="gone"}', values: 0x5 stale}
      - {series: 'up{job="node", instance="gone"}', values: 1x30}
      - {series: 'jetspec_health{job="node", instance="off"}', values: 0x5 stale}
      - {series: 'up{job="node", instance="off"}', values: 1x5 0x24}
      - {series: 'jetspec_health{job="node", instance="fine"}', values: 0x30}
      - {series: 'up{job="node", instance="fine"}', values: 1x30}
    alert_rule_test:
      - {alertname: JetspecAgentMissing, eval_time: 12m, exp_alerts: []}
      - alertname: JetspecAgentMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: node, instance: gone}
            exp_annotations:
              summary: gone is up, but its jetspec metrics have gone.
              hint: See `systemctl status jetspec`.

  - name: vLLM down is critical; a rejection warns with its reason; waiting does neither
    interval: 1m
    input_series:
      - {series: 'jetspec_health{instance="down"}', values: 2x30}
      - {series: 'jetspec_status_info{instance="down", phase="settled", reason="NotServing"}', values: 1x30}
      - {series: 'jetspec_health{instance="slow"}', values: 1x30}
      - {series: 'jetspec_status_info{instance="slow", phase="settled", reason="NoGain"}', values: 1x30}
      - {series: 'jetspec_health{instance="busy"}', values: 1x30}
      - {series: 'jetspec_status_info{instance="busy", phase="waiting", reason="Busy"}', values: 1x30}
      - {series: 'jetspec_health{instance="fine"}', values: 0x30}
      - {series: 'jetspec_status_info{instance="fine", phase="settled", reason="Passed"}', values: 1x30}
    alert_rule_test:
      - {alertname: JetspecVllmDown, eval_time: 4m, exp_alerts: []}
      - alertname: JetspecVllmDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: down}
            exp_annotations:
              summary: vLLM on down is down, and not for a planned restart.
              hint: "`jetspec status` says why."
      - alertname: JetspecNotAsAsked
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: slow, phase: settled, reason: NoGain}
            exp_annotations:
              summary: "vLLM on slow serves, but not as asked: NoGain."
              hint: "`jetspec status` has the figures and what to do."

  - name: a day without settling fires, through changes of reason; a pause, a hook or a window does not
    interval: 1m
    input_series:
      - {series: 'jetspec_status_info{instance="stuck", phase="waiting", reason="UnitEdited"}', values: 1x799 stale}
      - {series: 'jetspec_status_info{instance="stuck", phase="waiting", reason="Busy"}', values: _x800 1x900}
      - {series: 'jetspec_status_info{instance="driving", phase="waiting", reason="Deferred"}', values: 1x1700}
      - {series: 'jetspec_status_info{instance="held", phase="paused", reason="Paused"}', values: 1x1700}
    alert_rule_test:
      - {alertname: JetspecNotSettling, eval_time: 25h, exp_alerts: []}
      - alertname: JetspecNotSettling
        eval_time: 27h
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations:
              summary: jetspec on stuck has not settled for over a day.
              hint: "`jetspec status` says what it waits for."

  - name: three deaths in a week fire; two do not
    interval: 1m
    input_series:
      - {series: 'jetspec_kept_deaths{instance="frail"}', values: 3x5}
      - {series: 'jetspec_kept_deaths{instance="fine"}', values: 2x5}
    alert_rule_test:
      - alertname: JetspecKeptCommandDies
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: frail}
            exp_annotations:
              summary: vLLM on frail has died 3 times in 7 days.
              hint: "`jetspec history` has the cause of each."

  - name: one full run's restarts are fine; a steady stream is not
    interval: 5m
    input_series:
      - {series: 'jetspec_restarts_total{instance="once"}', values: 0+1x6 6x66}
      - {series: 'jetspec_restarts_total{instance="storm"}', values: 0+0.5x72}
    alert_rule_test:
      - alertname: JetspecManyRestarts
        eval_time: 6h
        exp_alerts:
          - exp_labels: {severity: warning, instance: storm}
            exp_annotations:
              summary: jetspec has restarted vLLM on storm over 12 times in 6 hours.
              hint: "`jetspec history` lists the runs. Does something keep changing the file or the unit?"
