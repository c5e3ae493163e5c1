apiVersion: apps/v1
kind: Deployment
metadata:
  name: normserve
spec:
  # `replicas` is left out because autoscaler.yaml sets it.
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45 # must be longer than NORMSERVE_DRAIN_SECONDS
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: normserve
      containers:
        - name: normserve
          image: normserve
          env:
            # With keys, the server accepts any Host header. If you remove them, set NORMSERVE_ALLOWED_HOSTS to your
            # ingress's host name.
            - name: NORMSERVE_API_KEYS_FILE
              value: /etc/normserve/keys/keys
            - name: NORMSERVE_PLANS
              value: /etc/normserve/plans
            - name: NORMSERVE_LOG_FORMAT
              value: json
            - name: NORMSERVE_DRAIN_DELAY_SECONDS # keep serving until every node has stopped routing to this pod
              value: "5"
            - name: NORMSERVE_DRAIN_SECONDS # the delay above, plus the 30 s that a request may take
              value: "35"
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          # The server derives its thread count and memory budget from these limits.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: scratch, mountPath: /scratch}
            - {name: cache, mountPath: /cache}
            - {name: keys, mountPath: /etc/normserve/keys, readOnly: true}
            - {name: plans, mountPath: /etc/normserve/plans, readOnly: true}
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: normserve-store
        - name: scratch
          emptyDir: {}
        - name: cache # the drivers' caches are in memory, where uploaded models cannot fill their disk
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
        - name: keys
          secret:
            secretName: normserve-keys
        - name: plans
          configMap:
            name: normserve-plans
