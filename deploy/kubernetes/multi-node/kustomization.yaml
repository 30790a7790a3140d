# One worker group across two nodes of eight GPUs. Needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, worker.yaml]
configMapGenerator:
  - name: fourstroke-worker
    behavior: merge
    literals: [FOURSTROKE_PIPELINE_PARALLEL_SIZE=2]
configurations: [name-references.yaml]
patches:
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: fourstroke-worker }
  - patch: | # only rank 0 listens
      apiVersion: v1
      kind: Service
      metadata: { name: fourstroke-worker }
      spec:
        selector: { leaderworkerset.sigs.k8s.io/worker-index: "0" }
