apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-detok
spec:
  replicas: 2
  minReadySeconds: 40 # until DNS, which is cached for 30 s, has told callers of the new pod
  selector:
    matchLabels: { app.kubernetes.io/component: detok }
  template:
    metadata:
      labels: { app.kubernetes.io/component: detok }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with FOURSTROKE_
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
        - name: detok
          image: fourstroke-front
          command: [fourstroke, detok, --detok-listen, "0.0.0.0:8103", --metrics-listen, "0.0.0.0:9100"]
          envFrom:
            - configMapRef: { name: fourstroke-front }
            - secretRef: { name: fourstroke }
          volumeMounts: [{ name: models, mountPath: /models }]
          resources:
            requests: { cpu: "1", memory: 512Mi }
          startupProbe:
            grpc: { port: 8103, service: live }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 8103, service: live }
            timeoutSeconds: 10
          readinessProbe:
            grpc: { port: 8103 }
            timeoutSeconds: 5
      volumes: [{ name: models, emptyDir: {} }]
---
# Headless: callers link to every address behind the name.
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-detok
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: detok }
  ports: [{ name: grpc, port: 8103 }]
