# For postgres_exporter --extend.query-path. Prometheus gives the samples their names: see prometheus.yml.
synapse_prune:
  cache_seconds: 120
  query: |
    SELECT name AS metric, l.*, value AS sample
    FROM prune_metric_samples, jsonb_to_record(labels) l (
        database text, consumer text, part text, place text, reason text, room text, state text, status text,
        stream text, "table" text, task text, version text, writer text)
  metrics:
    - sample: {usage: GAUGE, description: A metric of synapse_prune}
    - metric: {usage: LABEL}
    - database: {usage: LABEL}
    - consumer: {usage: LABEL}
    - part: {usage: LABEL}
    - place: {usage: LABEL}
    - reason: {usage: LABEL}
    - room: {usage: LABEL}
    - state: {usage: LABEL}
    - status: {usage: LABEL}
    - stream: {usage: LABEL}
    - table: {usage: LABEL}
    - task: {usage: LABEL}
    - version: {usage: LABEL}
    - writer: {usage: LABEL}
