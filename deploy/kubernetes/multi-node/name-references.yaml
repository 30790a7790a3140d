# Lets Kustomize put the generated ConfigMap's name into a LeaderWorkerSet.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name }
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name }
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/leaderTemplate/spec/initContainers/envFrom/configMapRef/name }
      - { kind: LeaderWorkerSet, path: spec/leaderWorkerTemplate/workerTemplate/spec/initContainers/envFrom/configMapRef/name }
