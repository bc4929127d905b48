# Qwen3-32B in FP8, on up to four of cluster.yaml's GPU workers. docs/guides/clusters.md is the manual.
proxy_location: EveryNode  # with the callback below: the head, and each node with an ingress

http_options:
  host: 127.0.0.1  # before opening it to a network, set OCTAVO_API_KEY in secrets.env
  port: 8000

logging_config:
  log_level: WARNING
  enable_access_log: false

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
      model: Qwen/Qwen3-32B-FP8
      # The weights take 32 GiB of an L40S's 45. One full context takes 4 GiB in FP8.
      kv_cache_dtype: fp8
      max_model_len: 32768
      min_replicas: 1  # 0 pays for no GPU while idle, and makes the next request wait for a node
      max_replicas: auto
      downscale_delay_s: 1800  # a new node must install and download before it serves
