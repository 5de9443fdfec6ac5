# kubectl apply -f serve_apps/kuberay-job.yaml
# It needs an image with wormi-ray installed, and a ReadWriteMany claim named wormi. See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: wormi-run
spec:
  entrypoint: wormi run quickstart --out runs/quickstart
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
              resources:
                limits: {cpu: "2", memory: 8Gi}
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
