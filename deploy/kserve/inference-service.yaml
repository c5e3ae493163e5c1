# Serves one plan as a KServe InferenceService. KServe advertises the path /v2/models/NAME/infer, where NAME is the
# service's name, so the plan's file must have that name too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batch-norm-plans
data:
  batch-norm.json: |
    {
      "operator": "batch_normalization",
      "input": {"shape": [-1, 2, 3]},
      "mean": [2, 6],
      "var": [1, 4],
      "epsilon": 1e-5,
      "activation": "relu"
    }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: batch-norm
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 10
    containers:
      - name: kserve-container
        image: normserve:cpu # change this to the name under which you pushed the image
        env:
          - name: PROTOCOL
            value: v2
          - name: NORMSERVE_PLANS
            value: /etc/normserve/plans
          - name: NORMSERVE_READ_ONLY # the replicas share no store, so a change would reach only one of them
            value: "true"
          # With no API key, the server refuses domain names that it was not given, and the ingress calls it by a name in
          # your cluster's domain. Narrow this to that domain, as in "*.default.example.com", once you know it.
          - name: NORMSERVE_ALLOWED_HOSTS
            value: "*"
          - name: NORMSERVE_LOG_FORMAT
            value: json
          - name: NORMSERVE_DRAIN_DELAY_SECONDS
            value: "5"
        ports:
          - containerPort: 8000
            protocol: TCP
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests: {cpu: "1", memory: 2Gi}
          limits: {cpu: "2", memory: 2Gi}
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
          - {name: plans, mountPath: /etc/normserve/plans, readOnly: true}
          - {name: scratch, mountPath: /scratch}
    volumes:
      - name: plans
        configMap:
          name: batch-norm-plans
      - name: scratch
        emptyDir: {}
