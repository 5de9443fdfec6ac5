# kubectl create secret generic wormi --from-literal=token=...
# kubectl apply -f serve_apps/kuberay-service.yaml
# It serves the run that kuberay-job.yaml makes, from the same claim. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: wormi
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    controller_options:
      runtime_env:
        env_vars:
          __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: wormi_ray.cluster.serve_mends.answer_503_for_a_lost_replica
          # Serve's defaults restart a proxy that is only slow, on an overloaded machine.
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "600"
          RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "120"
    applications:
      - name: wormi
        import_path: wormi_ray.serving.application:build
        args: {runs: [runs/quickstart], replicas: 2}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}  # Ray needs a token, which KubeRay generates for the cluster.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: wormi-ray:0.1.0
              env: &env
                - {name: WORMI_STORAGE, value: /wormi}
                - {name: WORMI_CACHE, value: /wormi/cache}
                - {name: HF_HOME, value: /wormi/models}
                - name: WORMI_TOKEN
                  valueFrom:
                    secretKeyRef: {name: wormi, key: token}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              volumeMounts: &mounts
                - {name: wormi, mountPath: /wormi}
          volumes: &volumes
            - name: wormi
              persistentVolumeClaim: {claimName: wormi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: wormi-ray:0.1.0
                env: *env
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
