# Serves live streams at uvos-live-serve-svc:8000. Set `device: cuda` to use the GPU group.
# The ReadWriteMany claim `uvos-spool` holds recorded rows that are not yet in the bucket.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: uvos-live
spec:
  serveConfigV2: |
    proxy_location: EveryNode # KubeRay counts a worker as ready only once its proxy responds.
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: uvos
        route_prefix: /
        import_path: uvos_stream.actors.live.app:build
        args:
          device: cpu
          replicas: {min: 1, max: 32}
          access: {hosts: [uvos-live-serve-svc]} # Add the host name of your ingress.
          # record: {out: "s3://masks/live"}
  rayClusterConfig:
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
      rayStartParams: {num-cpus: "0"} # Reserves the head's CPUs for the proxy and the gateway.
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          volumes: # The gateway, which writes the spool, runs on the head.
            - {name: spool, persistentVolumeClaim: {claimName: uvos-spool}}
          containers:
            - &ray
              name: ray
              image: uvos-stream:cpu
              securityContext: *confined
              envFrom: [{secretRef: {name: uvos-bucket, optional: true}}]
              env:
                - name: UVOS_TOKEN
                  valueFrom: {secretKeyRef: {name: uvos-live, key: UVOS_TOKEN}}
              volumeMounts: [{name: spool, mountPath: /home/uvos/.cache/uvos-stream/spool}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            containers:
              - <<: *ray
                volumeMounts: []
                resources: {limits: {cpu: "8", memory: 16Gi}}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - <<: *ray
                volumeMounts: []
                image: uvos-stream:gpu
                resources: {limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}}
