# A variant of ../kubernetes that gives each replica one NVIDIA GPU. The cluster needs NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes # or ../kubernetes-s3

images:
  - name: normserve # must match the newName in ../kubernetes/kustomization.yaml
    newTag: latest

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: normserve
      spec:
        strategy:
          rollingUpdate: # stop an old pod first, since a cluster seldom has a spare GPU for an extra one
            maxUnavailable: 1
            maxSurge: 0
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: normserve
                resources:
                  requests: {memory: 6Gi}
                  limits: {memory: 6Gi, nvidia.com/gpu: 1}
