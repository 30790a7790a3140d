# Others may reach only the API and the metrics. Ranks of a worker group talk without any secret.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fourstroke
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: fourstroke }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: fourstroke }
    - ports: [{ port: 8000 }, { port: 9100 }]
