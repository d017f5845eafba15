groups:
  - name: fanfold
    rules:
      - alert: FanfoldNoServer
        expr: absent(up{job="fanfold"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Fanfold server answers.

      # A target that was never up, such as that of a profile not in use, is not missed.
      - alert: FanfoldServerDown
        expr: up{job="fanfold"} == 0 and max_over_time(up{job="fanfold"}[1d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped answering."

      # A pod that is Pending is no target, so this asks kube-state-metrics. The wait is longer than
      # the startup probe's.
      - alert: FanfoldReducerMissing
        expr: |
          max by (namespace) (
            kube_statefulset_replicas{statefulset="fanfold-reducer"}
            - kube_statefulset_status_replicas_ready{statefulset="fanfold-reducer"}
          ) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }} lacks {{ $value }} of its reducers."

      - alert: FanfoldCheckpointFailed
        expr: sum by (instance) (increase(fanfold_checkpoints_total{outcome="failed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not write a checkpoint. Its log says why."

      - alert: FanfoldDurableStepFailed
        expr: sum by (instance) (increase(fanfold_durable_steps_total{outcome="failed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not sync a step to disk. Its log says why."

      # A code's series starts with its first request, which increase() therefore cannot see.
      - alert: FanfoldInternalErrors
        expr: |
          count by (instance) (
            increase(fanfold_requests_total{code=~"INTERNAL|UNKNOWN|DATA_LOSS"}[15m]) > 0
            or fanfold_requests_total{code=~"INTERNAL|UNKNOWN|DATA_LOSS"}
               unless last_over_time(fanfold_requests_total[1h] offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed requests through no fault of the caller."

      - alert: FanfoldSheddingLoad
        expr: |
          sum by (instance, reason) (rate(fanfold_refusals_total{reason=~"memory|queue"}[5m]))
            / on (instance) group_left sum by (instance) (rate(fanfold_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} refuses {{ $value | humanizePercentage }} of requests at its
            {{ $labels.reason }} limit.

      - alert: FanfoldQueueSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(fanfold_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, over 1% of requests wait more than a second to run."

      - alert: FanfoldMemoryNearLimit
        expr: max by (instance, device) (fanfold_memory_bytes / fanfold_memory_limit_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} uses {{ $value | humanizePercentage }} of its
            {{ $labels.device }} memory limit.

      # Well before the clients' default timeout of 300 s, while the missing ranks can be listed.
      - alert: FanfoldRoundStuck
        expr: max by (instance) (fanfold_oldest_round_seconds) > 120
        labels: {severity: warning}
        annotations:
          summary: "A round on {{ $labels.instance }} is stuck. `fanfold jobs` lists the missing ranks."

      - alert: FanfoldRoundsAborting
        expr: sum by (instance) (increase(fanfold_rounds_total{outcome="aborted"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Rounds keep aborting on {{ $labels.instance }}."

      - alert: FanfoldStragglers
        expr: |
          sum by (instance) (rate(fanfold_stragglers_total[15m]))
            / sum by (instance) (rate(fanfold_rounds_total{outcome="completed"}[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Elastic rounds on {{ $labels.instance }} keep closing without connected workers."

      - alert: FanfoldDeltasRefused
        expr: sum by (instance) (increase(fanfold_refused_contributions_total[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing deltas. `fanfold jobs` names the workers."

      - alert: FanfoldSpillFailed
        expr: sum by (instance) (increase(fanfold_spills_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not spill a contribution to disk."

      - alert: FanfoldLanesRefused
        expr: sum by (instance) (increase(fanfold_refusals_total{reason="ticket"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting lanes that were meant for another server."

      - alert: FanfoldBadTokens
        expr: sum by (instance) (increase(fanfold_refusals_total{reason="token"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting calls with a wrong or missing token."
