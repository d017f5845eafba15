global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts look for this job name.
  - job_name: fanfold
    static_configs:
      - targets: ["server:9464", "server-gpu:9464"]
