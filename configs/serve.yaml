# For `serve deploy configs/serve.yaml`, on a cluster that has uvos-stream with its `serve` extra.
# Set UVOS_TOKEN on the cluster's nodes. docs/live.md describes the settings.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # 0.0.0.0 accepts remote clients that send the token.
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: uvos
    route_prefix: /
    import_path: uvos_stream.actors.live.app:build
    args:
      preset: balanced
      replicas: {min: 1, max: 8}
      # record: {out: "s3://bucket/masks"}
      # cameras: {allow: [10.1.0.0/24]}
      # access: {hosts: [uvos.example.com]}
      # config: /etc/uvos/live.yaml  # More settings. Put camera URLs with passwords there.
