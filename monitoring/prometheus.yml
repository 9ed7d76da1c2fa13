# What Prometheus needs for postgres_exporter (port 9187) or sql_exporter (port 9237).
rule_files: [alerts.yml]

scrape_configs:
  - job_name: synapse_prune
    static_configs:
      - targets: ["localhost:9187"]
    # Both exporters fix a metric's name in their configuration, so ours travels in a label.
    metric_relabel_configs:
      - {source_labels: [metric], regex: "(synapse_prune_.+)", target_label: __name__}
      - {source_labels: [metric], regex: "synapse_prune_.+", target_label: metric, replacement: ""}
