apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-worker
spec:
  replicas: 1
  progressDeadlineSeconds: 21600
  strategy: { type: Recreate } # there are seldom eight GPUs to spare
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with FOURSTROKE_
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
        - name: worker
          image: fourstroke-worker-cuda
          command:
            [pin-model, run, fourstroke, worker, --worker-listen, "0.0.0.0:8102", --metrics-listen, "0.0.0.0:9100"]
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
          # No liveness probe: a worker's watchdog ends it if a step hangs, and loading may take hours.
          readinessProbe:
            grpc: { port: 8102 }
            timeoutSeconds: 5
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: fourstroke-models }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
        - name: host-tier # it lasts as long as the pod, through restarts of the container
          emptyDir: { medium: Memory }
---
# Headless: callers link to every address behind the name.
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: worker }
  ports: [{ name: grpc, port: 8102 }]
