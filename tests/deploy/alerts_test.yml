# For `promtool test rules`. In each case, server a has the trouble and server b comes close to it.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: servers that stop, restart, or never ran
    interval: 1m
    input_series:
      - {series: 'up{job="fanfold", instance="a"}', values: 1x4 0x20}
      - {series: 'up{job="fanfold", instance="b"}', values: 1x4 0 1x9 0 stale}
      - {series: 'up{job="fanfold", instance="unused"}', values: 0x25}
      - {series: 'up{job="other", instance="c"}', values: 1x25}
    alert_rule_test:
      - {eval_time: 6m, alertname: FanfoldServerDown}
      - eval_time: 10m
        alertname: FanfoldServerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fanfold, instance: a}
            exp_annotations: {summary: a has stopped answering.}
      - {eval_time: 15m, alertname: FanfoldNoServer}
      - eval_time: 20m
        alertname: FanfoldNoServer
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No Fanfold server answers.}

  - name: a reducer that is never scheduled, and one that is slow to start
    interval: 1m
    input_series:
      - {series: 'kube_statefulset_replicas{namespace="a", statefulset="fanfold-reducer"}', values: 3x20}
      - {series: 'kube_statefulset_status_replicas_ready{namespace="a", statefulset="fanfold-reducer"}', values: 2x20}
      - {series: 'kube_statefulset_replicas{namespace="b", statefulset="fanfold-reducer"}', values: 3x20}
      - {series: 'kube_statefulset_status_replicas_ready{namespace="b", statefulset="fanfold-reducer"}', values: 3x4 2x15}
      - {series: 'kube_statefulset_replicas{namespace="c", statefulset="other"}', values: 3x20}
      - {series: 'kube_statefulset_status_replicas_ready{namespace="c", statefulset="other"}', values: 0x20}
    alert_rule_test:
      - eval_time: 11m
        alertname: FanfoldReducerMissing
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a}
            exp_annotations: {summary: a lacks 1 of its reducers.}

  - name: one failed checkpoint
    interval: 1m
    input_series:
      - {series: 'fanfold_checkpoints_total{instance="a", outcome="failed"}', values: 0x4 1x30}
      - {series: 'fanfold_checkpoints_total{instance="b", outcome="failed"}', values: 0x35}
      - {series: 'fanfold_checkpoints_total{instance="b", outcome="ok"}', values: 0+1x35}
    alert_rule_test:
      - eval_time: 6m
        alertname: FanfoldCheckpointFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a could not write a checkpoint. Its log says why.}
      - {eval_time: 25m, alertname: FanfoldCheckpointFailed}

  - name: a first internal error, and a later one
    interval: 1m
    input_series:
      - {series: 'fanfold_requests_total{instance="a", code="INTERNAL"}', values: _x20 1x29 2x9}
      - {series: 'fanfold_requests_total{instance="b", code="NOT_FOUND"}', values: _x20 1+1x39}
    alert_rule_test:
      - eval_time: 21m
        alertname: FanfoldInternalErrors
        exp_alerts: &internal
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a failed requests through no fault of the caller.}
      - {eval_time: 45m, alertname: FanfoldInternalErrors}
      - {eval_time: 52m, alertname: FanfoldInternalErrors, exp_alerts: *internal}

  - name: refusals
    interval: 1m
    input_series:
      - {series: 'fanfold_requests_total{instance="a", code="OK"}', values: 0+950x20}
      - {series: 'fanfold_requests_total{instance="a", code="RESOURCE_EXHAUSTED"}', values: 0+50x20}
      - {series: 'fanfold_refusals_total{instance="a", reason="queue"}', values: 0+50x20}
      - {series: 'fanfold_refusals_total{instance="a", reason="token"}', values: 0+1x20}
      - {series: 'fanfold_requests_total{instance="b", code="OK"}', values: 0+1000x20}
      - {series: 'fanfold_refusals_total{instance="b", reason="memory"}', values: 0+5x20}
      - {series: 'fanfold_refusals_total{instance="b", reason="size"}', values: 0+100x20}
      - {series: 'fanfold_refusals_total{instance="b", reason="token"}', values: 0x9 50x10}
    alert_rule_test:
      - eval_time: 12m
        alertname: FanfoldSheddingLoad
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: queue}
            exp_annotations: {summary: a refuses 5% of requests at its queue limit.}
      - eval_time: 12m
        alertname: FanfoldBadTokens
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps getting calls with a wrong or missing token.}

  - name: a slow queue and full memory
    interval: 1m
    input_series:
      - {series: 'fanfold_queue_seconds_bucket{instance="a", le="1"}', values: 0+980x20}
      - {series: 'fanfold_queue_seconds_bucket{instance="a", le="2.5"}', values: 0+1000x20}
      - {series: 'fanfold_queue_seconds_bucket{instance="a", le="+Inf"}', values: 0+1000x20}
      - {series: 'fanfold_queue_seconds_bucket{instance="b", le="1"}', values: 0+995x20}
      - {series: 'fanfold_queue_seconds_bucket{instance="b", le="2.5"}', values: 0+1000x20}
      - {series: 'fanfold_queue_seconds_bucket{instance="b", le="+Inf"}', values: 0+1000x20}
      - {series: 'fanfold_memory_bytes{instance="a", device="cpu"}', values: 95x20}
      - {series: 'fanfold_memory_limit_bytes{instance="a", device="cpu"}', values: 1000x20}
      - {series: 'fanfold_memory_bytes{instance="a", device="cuda"}', values: 95x20}
      - {series: 'fanfold_memory_limit_bytes{instance="a", device="cuda"}', values: 100x20}
      - {series: 'fanfold_memory_bytes{instance="b", device="cpu"}', values: 85x9 99x10}
      - {series: 'fanfold_memory_limit_bytes{instance="b", device="cpu"}', values: 100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: FanfoldQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "On a, over 1% of requests wait more than a second to run."}
      - eval_time: 15m
        alertname: FanfoldMemoryNearLimit
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: cuda}
            exp_annotations: {summary: a uses 95% of its cuda memory limit.}

  - name: rounds that hang, abort, or leave workers out
    interval: 1m
    input_series:
      - {series: 'fanfold_oldest_round_seconds{instance="a"}', values: 0+60x4}
      - {series: 'fanfold_oldest_round_seconds{instance="b"}', values: 100x4}
      - {series: 'fanfold_rounds_total{instance="a", outcome="aborted"}', values: 0 1x9 2x9 3x9}
      - {series: 'fanfold_rounds_total{instance="b", outcome="aborted"}', values: 0x11 9x18}
      - {series: 'fanfold_rounds_total{instance="a", outcome="completed"}', values: 0+10x30}
      - {series: 'fanfold_rounds_total{instance="b", outcome="completed"}', values: 0+10x30}
      - {series: 'fanfold_stragglers_total{instance="a"}', values: 0+10x30}
      - {series: 'fanfold_stragglers_total{instance="b"}', values: 0+2x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: FanfoldRoundStuck
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: A round on a is stuck. `fanfold jobs` lists the missing ranks.}
      - eval_time: 24m
        alertname: FanfoldRoundsAborting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Rounds keep aborting on a.}
      - eval_time: 24m
        alertname: FanfoldStragglers
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Elastic rounds on a keep closing without connected workers.}

  - name: a full disk, a worker that keeps sending NaN, and a balancer that scatters lanes
    interval: 1m
    input_series:
      - {series: 'fanfold_durable_steps_total{instance="a", outcome="failed"}', values: 0x19 1x10}
      - {series: 'fanfold_durable_steps_total{instance="b", outcome="failed"}', values: 0 1x29}
      - {series: 'fanfold_durable_steps_total{instance="b", outcome="ok"}', values: 0+9x30}
      - {series: 'fanfold_spills_total{instance="a", outcome="failed"}', values: 0x19 1x10}
      - {series: 'fanfold_spills_total{instance="b", outcome="ok"}', values: 0+9x30}
      - {series: 'fanfold_refused_contributions_total{instance="a"}', values: 0+1x30}
      - {series: 'fanfold_refused_contributions_total{instance="b"}', values: 0x11 9x18}
      - {series: 'fanfold_refusals_total{instance="a", reason="ticket"}', values: 0+1x30}
      - {series: 'fanfold_refusals_total{instance="b", reason="ticket"}', values: 0x11 9x18}
      - {series: 'fanfold_refusals_total{instance="b", reason="size"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 24m
        alertname: FanfoldDurableStepFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a could not sync a step to disk. Its log says why.}
      - eval_time: 24m
        alertname: FanfoldSpillFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a could not spill a contribution to disk.}
      - eval_time: 24m
        alertname: FanfoldDeltasRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps refusing deltas. `fanfold jobs` names the workers.}
      - eval_time: 24m
        alertname: FanfoldLanesRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps getting lanes that were meant for another server.}
