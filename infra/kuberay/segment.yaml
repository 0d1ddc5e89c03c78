# Segments a bucket on CPU workers. For GPUs, add `--set device=cuda` and raise that group's
# maxReplicas.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: uvos-segment
spec:
  entrypoint: uvos segment s3://footage --out s3://masks/footage --allow-bad-inputs
  backoffLimit: 2 # A retry resumes a job that an error stopped.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # Reserves the head's CPUs for the driver.
      template:
        spec: &pod
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - &ray
              name: ray
              image: uvos-stream:cpu
              securityContext: *confined
              envFrom: [{secretRef: {name: uvos-bucket, optional: true}}]
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            containers:
              - <<: *ray
                resources: {limits: {cpu: "8", memory: 16Gi}}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 0 # Otherwise a long CPU job would start GPU pods for their CPUs.
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - <<: *ray
                image: uvos-stream:gpu
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}}
