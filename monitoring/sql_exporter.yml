# For justwatchcom's sql_exporter -config.file. Prometheus gives the samples their names: see prometheus.yml.
jobs:
  - name: synapse_prune
    interval: 2m
    connections: ["postgres://prometheus@/synapse?host=/var/run/postgresql&sslmode=disable"]
    queries:
      - name: synapse_prune
        help: A metric of synapse_prune
        values: [value]
        # The exporter adds the label database itself, and takes no NULL.
        labels: [metric, consumer, part, place, reason, room, state, status, stream, table, task, version, writer]
        query: |
          SELECT name AS metric, l.*, value
          FROM prune_metric_samples, jsonb_to_record('{
              "consumer": "", "part": "", "place": "", "reason": "", "room": "", "state": "", "status": "",
              "stream": "", "table": "", "task": "", "version": "", "writer": ""}' || labels) l (
              consumer text, part text, place text, reason text, room text, state text, status text,
              stream text, "table" text, task text, version text, writer text)
