# Stored responses, and nothing else. The gateways purge deleted and expired ones from its file.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-response-redis
spec:
  replicas: 1
  strategy: { type: Recreate } # two at once would write the same file
  selector:
    matchLabels: { app.kubernetes.io/component: response-redis }
  template:
    metadata:
      labels: { app.kubernetes.io/component: response-redis }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999 }
      containers:
        - name: response-redis
          image: redis:8.2.11-alpine
          workingDir: /data
          # A Redis that is killed while it rewrites its file leaves a copy, from which nothing would be purged.
          command: [sh, -c, 'rm -f temp-*.aof; exec "$0" "$@"', redis-server]
          args: [--requirepass, $(REDISCLI_AUTH), --save, "", --appendonly, "yes", --maxmemory, 4gb]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: fourstroke, key: REDIS_PASSWORD }
          resources:
            requests: { cpu: 500m, memory: 6Gi }
          volumeMounts: [{ name: responses, mountPath: /data }]
          startupProbe: # it refuses commands while it reads its file
            exec: { command: [redis-cli, -e, ping] }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            exec: { command: [redis-cli, -e, ping] }
            timeoutSeconds: 5
          readinessProbe:
            tcpSocket: { port: 6379 }
            periodSeconds: 1
      volumes:
        - name: responses
          persistentVolumeClaim: { claimName: fourstroke-responses }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fourstroke-responses
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 16Gi } # the file grows to twice its contents, and a rewrite makes a copy
---
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-response-redis
spec:
  selector: { app.kubernetes.io/component: response-redis }
  ports: [{ name: redis, port: 6379 }]
