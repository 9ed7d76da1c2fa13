# promtool test rules monitoring/alerts.test.yml
#
# Each database has one story, and each test lists every alert that fires.
rule_files: [alerts.yml]
evaluation_interval: 5m

tests:
  - name: no progress
    interval: 5m
    input_series:
      - {series: 'synapse_prune_info{database="blocked"}', values: 1x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="blocked",task="a"}', values: 0x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="blocked",task="b"}', values: 0x720}
      - {series: 'synapse_prune_task_status{database="blocked",task="a",status="off"}', values: 0x720}
      - {series: 'synapse_prune_worker_state{database="blocked",state="standby"}', values: 0x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="overdue",task="a"}', values: 0x720}
      - {series: 'synapse_prune_task_waits_until_timestamp_seconds{database="overdue",task="a"}', values: 3600x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="in_grace",task="a"}', values: 0x720}
      - {series: 'synapse_prune_task_waits_until_timestamp_seconds{database="in_grace",task="a"}', values: 3600+300x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="busy",task="a"}', values: 0+300x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="off",task="a"}', values: 0x720}
      - {series: 'synapse_prune_task_status{database="off",task="a",status="off"}', values: 1x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="copy",task="a"}', values: 0x720}
      - {series: 'synapse_prune_worker_state{database="copy",state="standby"}', values: 1x720}
      - {series: 'synapse_prune_task_last_progress_timestamp_seconds{database="stuck",task="a"}', values: 0x720}
      - {series: 'synapse_prune_worker_state{database="stuck",state="stuck"}', values: 1x720}
    promql_expr_test:
      - expr: &firing count by (alertname, database) (ALERTS{alertstate="firing"})
        eval_time: 49h
        exp_samples:
          - {labels: '{alertname="SynapsePruneWorkerStuck",database="stuck"}', value: 1}
      - expr: *firing
        eval_time: 51h
        exp_samples:
          - {labels: '{alertname="SynapsePruneWorkerStuck",database="stuck"}', value: 1}
          - {labels: '{alertname="SynapsePruneNoProgress",database="blocked"}', value: 1}
          - {labels: '{alertname="SynapsePruneNoProgress",database="overdue"}', value: 1}

  - name: one cause, one alert
    interval: 5m
    input_series:
      - {series: 'synapse_prune_task_status{database="refused",task="a",status="refused"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="refused",task="b",status="refused"}', values: 1x24}
      - {series: 'synapse_prune_part_up{database="refused",part="tables"}', values: 0x24}
      - {series: 'synapse_prune_task_status{database="failed",task="a",status="failed"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="failed",task="b",status="failed"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="once",task="a",status="failed"}', values: 0x21 1x2}
      - {series: 'synapse_prune_worker_state{database="paused",state="off"}', values: 1x24}
      - {series: 'synapse_prune_collected_timestamp_seconds{database="stale"}', values: 0x24}
      - {series: 'synapse_prune_task_status{database="stale",task="a",status="failed"}', values: 1x24}
      - {series: 'synapse_prune_collected_timestamp_seconds{database="fresh"}', values: 0+300x24}
      - {series: 'synapse_prune_part_up{database="locked",part="tables"}', values: 0x24}
      - {series: 'synapse_prune_part_up{database="locked",part="consumers"}', values: 0x24}
      - {series: 'synapse_prune_disk_full_timestamp_seconds{database="filling"}', values: 1000000x24}
      - {series: 'synapse_prune_disk_full_timestamp_seconds{database="roomy"}', values: 2000000x24}
      - {series: 'synapse_prune_task_reason{database="full",task="a",reason="disk_full"}', values: 1x24}
      - {series: 'synapse_prune_task_reason{database="full",task="b",reason="low_disk_space"}', values: 1x24}
      - {series: 'synapse_prune_task_status{database="full",task="a",status="failed"}', values: 1x24}
      - {series: 'synapse_prune_info{database="gone"}', values: 1x5}
      - {series: 'synapse_prune_info{database="upgraded",version="1"}', values: 1x5}
      - {series: 'synapse_prune_info{database="upgraded",version="2"}', values: _x5 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="SynapsePruneRefused",database="refused"}', value: 1}
          - {labels: '{alertname="SynapsePruneFailed",database="failed"}', value: 1}
          - {labels: '{alertname="SynapsePruneMetricsStale",database="stale"}', value: 1}
          - {labels: '{alertname="SynapsePruneMetricsIncomplete",database="locked"}', value: 1}
          - {labels: '{alertname="SynapsePruneDiskFilling",database="filling"}', value: 1}
          - {labels: '{alertname="SynapsePruneDiskFilling",database="full"}', value: 1}
          - {labels: '{alertname="SynapsePruneMetricsAbsent",database="gone"}', value: 1}

  - name: the only database has gone silent
    interval: 5m
    input_series:
      - {series: 'synapse_prune_info{database="gone"}', values: 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="SynapsePruneMetricsAbsent",database="gone"}', value: 1}
      - expr: *firing
        eval_time: 30h
        exp_samples:
          - {labels: '{alertname="SynapsePruneMetricsAbsent"}', value: 1}
