# It holds the prompts of open requests, so it writes no file. If it restarts, the scheduler fills it again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-redis
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once could each give out the lease
  selector:
    matchLabels: { app.kubernetes.io/component: redis }
  template:
    metadata:
      labels: { app.kubernetes.io/component: redis }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 999 }
      containers:
        - name: redis
          image: redis:8.2.11-alpine
          command: [redis-server, --requirepass, $(REDISCLI_AUTH), --save, "", --maxmemory, 4gb]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: fourstroke, key: REDIS_PASSWORD }
          resources:
            requests: { cpu: "1", memory: 6Gi }
          livenessProbe:
            exec: { command: [redis-cli, -e, ping] }
            timeoutSeconds: 5
          readinessProbe:
            tcpSocket: { port: 6379 }
            periodSeconds: 1
---
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-redis
spec:
  selector: { app.kubernetes.io/component: redis }
  ports: [{ name: redis, port: 6379 }]
