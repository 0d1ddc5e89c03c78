global:
  scrape_interval: 10s
scrape_configs:
  - job_name: ray
    authorization: {credentials_file: /run/secrets/ray_token}
    dns_sd_configs:
      - {names: [head, worker, gpu-worker], type: A, port: 8080}
  - job_name: live
    authorization: {credentials_file: /run/secrets/uvos_token}
    dns_sd_configs:
      - {names: [live], type: A, port: 8000}
