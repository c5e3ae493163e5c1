# Prometheus alert rules for normserve. NormserveDown assumes that the scrape job is called normserve. The other rules
# work with any job name.
groups:
  - name: normserve
    rules:
      - alert: NormserveDown
        expr: absent(up{job="normserve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of normserve can be scraped.

      # Probes are left out, because a 503 from a replica that is starting or draining is not an error.
      - alert: NormserveErrors
        expr: |
          sum by (job) (rate(normserve_requests_total{route!~"/healthz|/readyz|/metrics|/v2/health/.*", status=~"5.."}[5m]))
            / sum by (job) (rate(normserve_requests_total{route!~"/healthz|/readyz|/metrics|/v2/health/.*"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with a 5xx status."

      - alert: NormserveOverloaded
        expr: |
          sum by (job) (rate(normserve_requests_total{status="429"}[5m]))
            / sum by (job) (rate(normserve_requests_total{route!~"/healthz|/readyz|/metrics|/v2/health/.*"}[5m]))
            > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away with 429. Add replicas or memory."

      - alert: NormserveQueueing
        expr: |
          histogram_quantile(0.95, sum by (job, device, le) (rate(normserve_stage_seconds_bucket{stage="queue"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Runs wait more than half a second for {{ $labels.device }}. Add replicas.

      - alert: NormserveDeviceDown
        expr: normserve_device_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} is down on {{ $labels.instance }}. GET /v1/devices says why."

      - alert: NormserveDeviceFlapping
        expr: increase(normserve_device_faults_total[30m]) > 3 and normserve_device_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} keeps failing and coming back."

      - alert: NormserveStoreDown
        expr: normserve_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the plan store, and runs only the plans in its cache."

      # The series for status 507 does not exist before the first such reply, so increase() misses that reply. The
      # second term catches a series that is new.
      - alert: NormserveStoreFull
        expr: |
          sum by (job) (
            increase(normserve_requests_total{status="507"}[15m]) > 0
              or (normserve_requests_total{status="507"} unless normserve_requests_total{status="507"} offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: The plan store is full. Delete plans, give it room, or raise --max-plans.
