# Asks the Hub once for the model's commit, config and tokenizer, keeps them, and hands them to each new pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fourstroke-model-files
spec:
  replicas: 1
  strategy: { type: Recreate } # its volume fits one node
  selector:
    matchLabels: { app.kubernetes.io/component: model-files }
  template:
    metadata:
      labels: { app.kubernetes.io/component: model-files }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with FOURSTROKE_
      securityContext: { runAsNonRoot: true, fsGroup: 10001 }
      containers:
        - name: model-files
          image: fourstroke-front
          command: [pin-model, share, "0.0.0.0:8104"]
          envFrom:
            - configMapRef: { name: fourstroke-front }
            - secretRef: { name: fourstroke }
          env: [{ name: HF_HUB_OFFLINE, value: "0" }]
          resources:
            requests: { cpu: 100m, memory: 256Mi }
          volumeMounts: [{ name: models, mountPath: /models }]
          readinessProbe:
            tcpSocket: { port: 8104 }
            periodSeconds: 2
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: fourstroke-model-files }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fourstroke-model-files
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: fourstroke-model-files
spec:
  selector: { app.kubernetes.io/component: model-files }
  ports: [{ name: http, port: 8104 }]
