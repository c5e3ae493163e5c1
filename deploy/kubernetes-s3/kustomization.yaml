# A variant of ../kubernetes that stores plans in an S3 bucket instead of a shared volume. Create the Secret
# normserve-s3 first, with NORMSERVE_STORE and the AWS_* variables.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes

patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: normserve-store
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: normserve
      spec:
        template:
          spec:
            containers:
              - name: normserve
                env:
                  # Naming this key makes it required. Without it, each pod would use a private store.
                  - name: NORMSERVE_STORE
                    valueFrom:
                      secretKeyRef: {name: normserve-s3, key: NORMSERVE_STORE}
                envFrom:
                  - secretRef: {name: normserve-s3}
                volumeMounts:
                  - {mountPath: /data, $patch: delete}
            volumes:
              - {name: store, $patch: delete}
