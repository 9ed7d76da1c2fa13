groups:
  - name: synapse_prune
    rules:
      # A wait with a known end is normal: on a busy server, state_groups nearly always sits out a grace period.
      - alert: SynapsePruneNoProgress
        expr: |
          time() - synapse_prune_task_last_progress_timestamp_seconds > 2 * 86400
          unless synapse_prune_task_waits_until_timestamp_seconds > time()
          unless ignoring (status) synapse_prune_task_status{status=~"off|refused|failed"} == 1
          unless ignoring (task, state) synapse_prune_worker_state{state="standby"} == 1
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.task }} has made no progress in {{ $labels.database }} for two days"
          description: "SELECT * FROM prune_status says what it waits for."

      - alert: SynapsePruneRefused
        expr: synapse_prune_task_status{status="refused"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.task }} refuses to prune {{ $labels.database }}"
          description: "SELECT * FROM prune_status gives the cause and the remedy."

      - alert: SynapsePruneFailed
        expr: synapse_prune_task_status{status="failed"} == 1
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.task }} keeps failing in {{ $labels.database }}"
          description: "SELECT * FROM prune_status gives the error. The batch was rolled back."

      - alert: SynapsePruneWorkerStuck
        expr: synapse_prune_worker_state{state="stuck"} == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The background worker cannot work in {{ $labels.database }}"
          description: "SELECT * FROM prune_check() gives the cause and the remedy."

      - alert: SynapsePruneMetricsStale
        expr: time() - synapse_prune_collected_timestamp_seconds > 1800
        labels:
          severity: warning
        annotations:
          summary: "The metrics of {{ $labels.database }} are over half an hour old"
          description: "See the log of synapse-prune-metrics.service."

      - alert: SynapsePruneMetricsIncomplete
        expr: synapse_prune_part_up == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The metrics of {{ $labels.database }} lack the part {{ $labels.part }}"
          description: "SELECT * FROM prune_check() looks for the cause."
