# promtool test rules monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: no progress
    interval: 5m
    input_series:
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="d",task="blocked"}', values: 0x720}
      - {series: 'synapse_prune_task_status{database="d",task="blocked",status="waiting"}', values: 1x720}
      - {series: 'synapse_prune_task_status{database="d",task="blocked",status="off"}', values: 0x720}
      - {series: 'synapse_prune_worker_state{database="d",state="standby"}', values: 0x720}
      # The end of its wait has come and gone.
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="d",task="overdue"}', values: 0x720}
      - {series: 'synapse_prune_task_waits_until_timestamp_seconds{database="d",task="overdue"}', values: 3600x720}
      # None of the rest may fire.
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="d",task="in_grace"}', values: 0x720}
      - {series: 'synapse_prune_task_waits_until_timestamp_seconds{database="d",task="in_grace"}', values: 3600+300x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="d",task="busy"}', values: 0+300x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="d",task="off"}', values: 0x720}
      - {series: 'synapse_prune_task_status{database="d",task="off",status="off"}', values: 1x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="copy",task="any"}', values: 0x720}
      - {series: 'synapse_prune_worker_state{database="copy",state="standby"}', values: 1x720}
    alert_rule_test:
      - {alertname: SynapsePruneNoProgress, eval_time: 49h, exp_alerts: []}
      - alertname: SynapsePruneNoProgress
        eval_time: 51h
        exp_alerts:
          - exp_labels: {severity: warning, database: d, task: blocked}
            exp_annotations:
              summary: blocked has made no progress in d for two days
              description: &waits SELECT * FROM prune_status says what it waits for.
          - exp_labels: {severity: warning, database: d, task: overdue}
            exp_annotations: {summary: overdue has made no progress in d for two days, description: *waits}

  - name: trouble that lasts, and trouble that passes
    interval: 5m
    input_series:
      - {series: 'synapse_prune_task_status{database="d",task="a",status="refused"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="d",task="b",status="failed"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="d",task="once",status="failed"}', values: 0x21 1x2}
      - {series: 'synapse_prune_task_status{database="d",task="once",status="refused"}', values: 0x21 1x2}
      - {series: 'synapse_prune_worker_state{database="d",state="stuck"}', values: 1x24}
      - {series: 'synapse_prune_worker_state{database="paused",state="off"}', values: 1x24}
      - {series: 'synapse_prune_collected_timestamp_seconds{database="d"}', values: 0x24}
      - {series: 'synapse_prune_collected_timestamp_seconds{database="fresh"}', values: 0+300x24}
      - {series: 'synapse_prune_part_up{database="d",part="tables"}', values: 0x24}
      - {series: 'synapse_prune_part_up{database="d",part="tasks"}', values: 1x24}
    alert_rule_test:
      - alertname: SynapsePruneRefused
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, database: d, task: a, status: refused}
            exp_annotations:
              summary: a refuses to prune d
              description: SELECT * FROM prune_status gives the cause and the remedy.
      - alertname: SynapsePruneFailed
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: critical, database: d, task: b, status: failed}
            exp_annotations:
              summary: b keeps failing in d
              description: SELECT * FROM prune_status gives the error. The batch was rolled back.
      - alertname: SynapsePruneWorkerStuck
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, database: d, state: stuck}
            exp_annotations:
              summary: The background worker cannot work in d
              description: SELECT * FROM prune_check() gives the cause and the remedy.
      - alertname: SynapsePruneMetricsStale
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, database: d}
            exp_annotations:
              summary: The metrics of d are over half an hour old
              description: See the log of synapse-prune-metrics.service.
      - alertname: SynapsePruneMetricsIncomplete
        eval_time: 2h
        exp_alerts:
          - exp_labels: {severity: warning, database: d, part: tables}
            exp_annotations:
              summary: The metrics of d lack the part tables
              description: SELECT * FROM prune_check() looks for the cause.
