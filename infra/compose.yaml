# A Ray cluster and an S3 store on one machine. docs/deployment.md has the commands.
name: uvos

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-ray: &ray
  <<: *confined
  image: uvos-stream:cpu
  pull_policy: never # The `head` service builds the image.
  init: true
  shm_size: 4gb
  environment:
    # The default is 30% of the machine's memory. Ray uses disk instead if that exceeds shm_size.
    RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES: "3500000000"
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret}
    UVOS_TOKEN: ${UVOS_TOKEN:?set it to a random secret}
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    AWS_ACCESS_KEY_ID: ${MINIO_ROOT_USER:?set it to a user name}
    AWS_SECRET_ACCESS_KEY: ${MINIO_ROOT_PASSWORD:?set it to a random secret}

x-worker: &worker
  <<: *ray
  command: ray start --block --address head:6379 --metrics-export-port 8080
  depends_on:
    head: {condition: service_healthy}

services:
  minio:
    <<: *confined
    build: {context: ., dockerfile: minio.Dockerfile}
    command: minio server /home/mambauser/data --address :9000
    environment:
      MINIO_ROOT_USER: ${MINIO_ROOT_USER:?set it to a user name}
      MINIO_ROOT_PASSWORD: ${MINIO_ROOT_PASSWORD:?set it to a random secret}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["buckets:/home/mambauser/data"]

  head:
    <<: *ray
    build: {context: .., dockerfile: infra/Dockerfile}
    pull_policy: build
    command: >-
      ray start --block --head --port 6379 --num-cpus 0 --dashboard-host 0.0.0.0
      --metrics-export-port 8080
    ports: ["127.0.0.1:8265:8265"]
    depends_on: [minio]
    healthcheck:
      test: wget --quiet --output-document - http://localhost:8265/api/gcs_healthz
      interval: 5s
      start_period: 60s

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: uvos-stream:gpu
    build: {context: .., dockerfile: infra/Dockerfile, args: {DEVICE: gpu}}
    pull_policy: build
    gpus: all

  live: # Runs on a private cluster, so that batch jobs cannot reserve its CPUs.
    <<: *ray
    profiles: [live]
    command: uvos serve --host 0.0.0.0 --out s3://masks/live
    depends_on: [minio]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["spool:/home/uvos/.cache/uvos-stream/spool"] # Rows not yet written to the bucket.
    stop_grace_period: 2m # Allows time to commit the spooled rows.

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    user: nobody
    secrets: [ray_token, uvos_token]
    volumes: ["./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a random secret}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/uvos.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboard.json:ro

secrets:
  ray_token: {environment: RAY_AUTH_TOKEN}
  uvos_token: {environment: UVOS_TOKEN}

volumes:
  buckets:
  spool:
