# The plan store. All replicas mount it, so it needs a storage class with ReadWriteMany and hard links, such as NFS or
# CephFS. If your cluster has none, use ../kubernetes-s3.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: normserve-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
