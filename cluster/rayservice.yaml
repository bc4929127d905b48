# kubectl apply -f cluster/rayservice.yaml, with KubeRay 1.6 or later and your image's name.
# docs/guides/clusters.md is the manual.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: octavo
spec:
  # Clients call octavo-head-svc:8000. KubeRay's octavo-serve-svc also lists the GPU workers, which
  # run no proxy: a stream that entered through a GPU worker could not outlive it.
  serveConfigV2: |
    proxy_location: EveryNode  # with the callback below: the head, and each node with an ingress
    http_options:
      host: 0.0.0.0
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
          kv_cache_dtype: fp8
          max_model_len: 32768
          min_replicas: 1
          max_replicas: auto
          downscale_delay_s: 1800

  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300

    headGroupSpec:
      resources:
        CPU: "0"  # keeps generators away from Ray's control processes
        octavo_front: "8"  # places for light stages; a redeploy holds the old and the new at once
        octavo_gpu_workers: "4"  # how many GPUs can be launched: `maxReplicas` of the group `gpu`
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: &image registry.example.com/octavo:1
              # With OCTAVO_API_KEY in it, since the proxy listens on 0.0.0.0.
              envFrom: &secrets
                - secretRef: {name: octavo}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources: &light
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              # These ask Ray and not the model, so a load may take as long as it needs. KubeRay's
              # own would wait for a proxy on each worker, and never find it ready.
              readinessProbe: &ready
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: &alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 60

    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            # Keep to one kind of card: a stream fails over only to a generator that gives the same
            # bits. NVIDIA's GPU feature discovery sets this label; your cloud may have its own.
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-L40S
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources:
                  requests: {cpu: "6", memory: 48Gi, ephemeral-storage: 60Gi}
                  limits: {memory: 48Gi, nvidia.com/gpu: "1"}
                readinessProbe: *ready
                livenessProbe: *alive

      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        resources:
          octavo_front: "4"  # as many as the pod's one proxy keeps busy
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources: *light
                readinessProbe: *ready
                livenessProbe: *alive
