# serve run serve_apps/household.yaml
# A relative path starts where Ray was started.
http_options:
  host: 127.0.0.1  # Serve's own default here is every address. Any but loopback needs WORMI_TOKEN.
  port: 8000
controller_options:
  runtime_env:
    env_vars:
      # Without this, a request in a replica that dies gets 500, not 503.
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: wormi_ray.cluster.serve_mends.answer_503_for_a_lost_replica
      # Serve's defaults restart a proxy that is only slow, on an overloaded machine.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "120"
applications:
  - name: wormi
    import_path: wormi_ray.serving.application:build
    args:
      runs: [runs/quickstart]
