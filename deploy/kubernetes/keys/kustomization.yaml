# Gives the gateways keys.toml from the Secret fourstroke-keys. List it under `components` in your overlay.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: fourstroke-gateway }
      spec:
        template:
          spec:
            containers:
              - name: gateway
                env: [{ name: FOURSTROKE_API_KEYS_FILE, value: /keys/keys.toml }]
                # A folder, because a subPath would never show a change to the Secret.
                volumeMounts: [{ name: keys, mountPath: /keys, readOnly: true }]
            volumes: [{ name: keys, secret: { secretName: fourstroke-keys } }]
