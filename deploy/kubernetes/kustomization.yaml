# Runs two to ten replicas of the CPU image, which share their plans through a volume. To deploy:
#   kubectl create secret generic normserve-keys --from-literal=keys="$(openssl rand -hex 24)"
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - store.yaml

labels:
  - pairs:
      app.kubernetes.io/name: normserve
    includeSelectors: true

images:
  - name: normserve
    newName: normserve # change this to the name under which you pushed the image
    newTag: cpu

# These plans are declared at start (--plans). The ConfigMap's name includes a hash of the files, so editing one
# restarts the replicas.
configMapGenerator:
  - name: normserve-plans
    files:
      - plans/example.json
