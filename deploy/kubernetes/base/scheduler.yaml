apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-scheduler
spec:
  replicas: 2
  minReadySeconds: 40 # until DNS, which is cached for 30 s, has told callers of the new pod
  selector:
    matchLabels: { app.kubernetes.io/component: scheduler }
  template:
    metadata:
      labels: { app.kubernetes.io/component: scheduler }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with FOURSTROKE_
      securityContext: { runAsNonRoot: true }
      containers:
        - name: scheduler
          image: fourstroke-front
          command: [fourstroke, scheduler, --scheduler-listen, "0.0.0.0:8101", --metrics-listen, "0.0.0.0:9100"]
          envFrom:
            - configMapRef: { name: fourstroke-front }
            - secretRef: { name: fourstroke }
          resources:
            requests: { cpu: "1", memory: 2Gi }
          startupProbe:
            grpc: { port: 8101, service: live }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 8101, service: live }
            timeoutSeconds: 10
          readinessProbe: # a standby is not serving, but must count as ready for a rollout to go on
            grpc: { port: 8101, service: live }
            timeoutSeconds: 5
---
# Headless: callers link to every address behind the name.
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-scheduler
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/component: scheduler }
  ports: [{ name: grpc, port: 8101 }]
