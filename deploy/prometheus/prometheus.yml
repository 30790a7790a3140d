global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Compose's DNS gives one address for each replica.
scrape_configs:
  - job_name: fourstroke-gateway
    dns_sd_configs: [{ names: [gateway], type: A, port: 8000, refresh_interval: 10s }]
  - job_name: fourstroke-scheduler
    dns_sd_configs: [{ names: [scheduler], type: A, port: 9100, refresh_interval: 10s }]
  - job_name: fourstroke-worker
    dns_sd_configs: [{ names: [worker], type: A, port: 9100, refresh_interval: 10s }]
  - job_name: fourstroke-detok
    dns_sd_configs: [{ names: [detok], type: A, port: 9100, refresh_interval: 10s }]
