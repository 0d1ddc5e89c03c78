# Fine-tunes the shipped model on CPU workers, with the data on the ReadWriteMany claim `uvos-data`.
# Add `--set device=cuda` to use the GPU group.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: uvos-train
spec:
  entrypoint: >-
    uvos train configs/train/finetune.yaml --data /data/labelled --out /data/runs/finetune
    --workers 2
  backoffLimit: 2 # A retry resumes from the last checkpoint.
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
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: uvos-data}}
          containers:
            - &ray
              name: ray
              image: uvos-stream:cpu
              securityContext: *confined
              envFrom: [{secretRef: {name: uvos-bucket, optional: true}}]
              volumeMounts: [{name: data, mountPath: /data}]
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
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
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            <<: *pod
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - <<: *ray
                image: uvos-stream:gpu
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}}
