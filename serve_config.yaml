# serve deploy serve_config.yaml, or serve run serve_config.yaml. docs/reference/settings.md lists the keys.
proxy_location: EveryNode  # with the callback below: the head, and each node with an ingress

http_options:
  host: 127.0.0.1  # 0.0.0.0 serves the network, and needs a key: see docs/guides/access.md
  port: 8000

logging_config:
  log_level: WARNING
  enable_access_log: false

# These cut Ray's own CPU use, have frozen replicas ended at once, and keep proxies off GPU nodes.
# They apply when Serve starts: `serve shutdown` first.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.ray_compat.run_proxies_beside_ingresses

applications:
  - name: octavo
    route_prefix: /
    import_path: deployments.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: auto  # a GPU where the cluster has one
      quantization: fp8
      max_batch_size: 16
      batch_wait_ms: 3
      min_replicas: 1
      max_replicas: auto  # one for each GPU that the cluster has or can launch, or else each machine
