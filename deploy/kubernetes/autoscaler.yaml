apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: normserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: normserve
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # A replica does all its network I/O on one thread, so it is saturated at about one core. The target is a percentage
    # of the CPU request, which is one core.
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70
