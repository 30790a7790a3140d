apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: fourstroke-group # its controller makes a Service of this name
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # All ranks exit when one does. Their containers then restart in the same pods, which keeps the host tier.
    restartPolicy: None
    workerTemplate:
      metadata:
        labels: &labels { app.kubernetes.io/name: fourstroke, app.kubernetes.io/component: worker }
      spec: &pod
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
        initContainers:
          - name: model-files
            image: fourstroke-worker-cuda
            command: [pin-model, fetch, "http://fourstroke-model-files:8104"]
            envFrom:
              - configMapRef: { name: fourstroke-worker }
              - secretRef: { name: fourstroke }
            volumeMounts: [{ name: models, mountPath: /models }]
        containers:
          - &container
            name: worker
            image: fourstroke-worker-cuda
            command:
              - pin-model
              - run
              - torchrun
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --nproc-per-node=8
              - --module
              - fourstroke
              - worker
              - --worker-listen=0.0.0.0:8102
              - --metrics-listen=0.0.0.0:9100
            envFrom:
              - configMapRef: { name: fourstroke-worker }
              - secretRef: { name: fourstroke }
            resources:
              requests: { cpu: "16", memory: 640Gi } # with the host tier
              limits: { nvidia.com/gpu: 8 }
            volumeMounts:
              - { name: models, mountPath: /models }
              - { name: shared-memory, mountPath: /dev/shm }
              - { name: host-tier, mountPath: /host-tier }
        volumes:
          - name: models
            persistentVolumeClaim: { claimName: fourstroke-models }
          - name: shared-memory
            emptyDir: { medium: Memory, sizeLimit: 16Gi }
          - name: host-tier # it lasts as long as the pod, through restarts of the container
            emptyDir: { medium: Memory }
    leaderTemplate:
      metadata:
        labels: *labels
        annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
      spec:
        <<: *pod
        containers:
          - <<: *container
            readinessProbe:
              grpc: { port: 8102 }
              timeoutSeconds: 5
