# Each alert is for a whole database, and stays silent while one above it gives the cause.
groups:
  - name: synapse_prune
    rules:
      - record: synapse_prune:stale
        expr: max by (instance, database) (time() - synapse_prune_collected_timestamp_seconds > 1800)
      - record: synapse_prune:stopped
        expr: |
          max by (instance, database) (
            synapse_prune:stale
            or synapse_prune_task_reason{reason=~"low_disk_space|no_room|disk_full"} == 1
            or synapse_prune_worker_state{state="stuck"} == 1)

      - alert: SynapsePruneMetricsAbsent
        expr: |
          max by (instance, database) (max_over_time(synapse_prune_info[1d])) unless on (instance, database) synapse_prune_info
          or on () absent(synapse_prune_info)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The metrics of synapse_prune are missing"
          description: "See the exporter's log, and whether PostgreSQL runs."

      - alert: SynapsePruneMetricsStale
        expr: synapse_prune:stale
        labels:
          severity: warning
        annotations:
          summary: "The metrics of {{ $labels.database }} are over half an hour old"
          description: "See the log of the exporter, or of synapse-prune-metrics.service."

      - alert: SynapsePruneDiskFilling
        expr: |
          max by (instance, database) (
            synapse_prune_disk_full_timestamp_seconds - time() < 14 * 86400
            or synapse_prune_task_reason{reason=~"low_disk_space|no_room|disk_full"} == 1)
          unless synapse_prune:stale
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: "The disk of {{ $labels.database }} is nearly full, or will be within two weeks"
          description: "SELECT * FROM prune_explain() says when, what grows, and what to do."

      - alert: SynapsePruneWorkerStuck
        expr: max by (instance, database) (synapse_prune_worker_state{state="stuck"} == 1) unless synapse_prune:stale
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The background worker cannot work in {{ $labels.database }}"
          description: "SELECT * FROM prune_check() gives the cause and the remedy."

      - alert: SynapsePruneFailed
        expr: count by (instance, database) (synapse_prune_task_status{status="failed"} == 1) unless synapse_prune:stopped
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: "A task keeps failing in {{ $labels.database }}"
          description: "SELECT * FROM prune_status gives the error. The batch was rolled back."

      - alert: SynapsePruneRefused
        expr: |
          count by (instance, database) (synapse_prune_task_status{status="refused"} == 1)
          unless synapse_prune:stopped
          unless on (instance, database) synapse_prune_task_status{status="failed"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "A task refuses to prune {{ $labels.database }}"
          description: "SELECT * FROM prune_status gives the cause and the remedy."

      - alert: SynapsePruneMetricsIncomplete
        expr: |
          count by (instance, database) (synapse_prune_part_up == 0)
          unless synapse_prune:stopped
          unless on (instance, database) synapse_prune_task_status{status=~"refused|failed"} == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "A part of the metrics of {{ $labels.database }} cannot be read"
          description: "SELECT * FROM prune_check() looks for the cause."

      # A wait with a known end is normal: on a busy server, state_groups nearly always sits out a grace period.
      - alert: SynapsePruneNoProgress
        expr: |
          count by (instance, database) (
            time() - synapse_prune_task_last_progress_timestamp_seconds > 2 * 86400
            unless on (instance, database, task) synapse_prune_task_waits_until_timestamp_seconds > time()
            unless on (instance, database, task) synapse_prune_task_status{status="off"} == 1)
          unless synapse_prune:stopped
          unless on (instance, database) synapse_prune_task_status{status=~"refused|failed"} == 1
          unless on (instance, database) synapse_prune_worker_state{state="standby"} == 1
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "A task has made no progress in {{ $labels.database }} for two days"
          description: "SELECT * FROM prune_status says what it waits for."
