apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-gateway
spec:
  replicas: 2
  progressDeadlineSeconds: 21600 # it is ready only once the worker has its weights
  selector:
    matchLabels: { app.kubernetes.io/component: gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/component: gateway }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with FOURSTROKE_
      terminationGracePeriodSeconds: 140 # the pause below, plus FOURSTROKE_SHUTDOWN_TIMEOUT, plus some
      securityContext: { runAsNonRoot: true }
      initContainers:
        - name: model-files
          image: fourstroke-front
          command: [pin-model, fetch, "http://fourstroke-model-files:8104"]
          envFrom:
            - configMapRef: { name: fourstroke-front }
            - secretRef: { name: fourstroke }
          volumeMounts: [{ name: models, mountPath: /models }]
      containers:
        - name: gateway
          image: fourstroke-front
          command: [fourstroke, gateway, --host, 0.0.0.0]
          envFrom:
            - configMapRef: { name: fourstroke-front }
            - secretRef: { name: fourstroke }
          env:
            - name: FOURSTROKE_RESPONSE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@fourstroke-response-redis:6379
          ports: [{ name: http, containerPort: 8000 }]
          volumeMounts: [{ name: models, mountPath: /models }]
          resources:
            requests: { cpu: "2", memory: 2Gi }
          lifecycle:
            preStop: # until the Service has stopped sending new requests here
              exec: { command: [sleep, "10"] }
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 10
          readinessProbe: # patient, because a gateway holds new requests through a short recovery
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            failureThreshold: 6
      volumes: [{ name: models, emptyDir: {} }]
---
apiVersion: v1
kind: Service
metadata:
  name: fourstroke
spec:
  selector: { app.kubernetes.io/component: gateway }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fourstroke-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # while no worker is up, no gateway is ready
  selector:
    matchLabels: { app.kubernetes.io/component: gateway }
