# Each alert compares a recorded series with a threshold. docs/operating.md says what to do.
# A job is one cell: a scheduler and its standbys.
groups:
  - name: baton-records
    rules:
      - record: baton:targets_missed:ratio_rate5m
        expr: |
          sum by (job, model, priority, latency) (rate(baton_targets_total{result="missed"}[5m]))
            / (sum by (job, model, priority, latency) (rate(baton_targets_total[5m])) > 0)
      - record: baton:requests_failed:ratio_rate5m
        expr: |
          sum by (job, model) (rate(baton_requests_total{status=~"internal|deadline_exceeded"}[5m]))
            / (sum by (job, model) (rate(baton_requests_total[5m])) > 0)
      - record: baton:requests_refused:rate5m
        expr: sum by (job, model) (rate(baton_requests_total{status="resource_exhausted"}[5m]))
      - record: baton:tokens_wasted:ratio_rate5m
        expr: |
          sum by (job, model) (rate(baton_wasted_tokens_total[5m]))
            / (sum by (job, model) (rate(baton_prefilled_tokens_total[5m])) > 0)
      - record: baton:pulls_failed:ratio_rate5m
        expr: |
          sum by (job, model) (rate(baton_transfer_seconds_count{kind="failed_pull"}[5m]))
            / (sum by (job, model) (rate(baton_transfer_seconds_count{kind=~".*pull"}[5m])) > 0)
      - record: baton:workers_lacking:count
        expr: |
          max by (job, model, role) (baton_workers_wanted)
            - (sum by (job, model, role) (baton_workers{health="healthy"}) > 0)
      - record: baton:models_known:count
        expr: count by (job) (baton_ready) or 0 * count by (job) (baton_loop_lag_seconds_count)
      - record: baton:loop_lag_seconds:p99_5m
        expr: histogram_quantile(0.99, sum by (job, le) (rate(baton_loop_lag_seconds_bucket[5m])))

  - name: baton
    rules:
      - alert: BatonSchedulerDown
        # A standby has no such series, so this is about all the schedulers of a job.
        expr: |
          count by (job) (last_over_time(baton_loop_lag_seconds_count[1h]))
            unless count by (job) (baton_loop_lag_seconds_count)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler of {{ $labels.job }} can be scraped.
      - alert: BatonModelNotReady
        expr: max by (job, model) (baton_ready) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The workers of {{ $labels.model }} in {{ $labels.job }} cannot serve a request from start to end.
      - alert: BatonNoModel
        # A model has no series until a worker has named it, nor once it has been forgotten.
        expr: baton:models_known:count < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The scheduler of {{ $labels.job }} has no worker, and knows no model.
      - alert: BatonRequestsFailing
        expr: baton:requests_failed:ratio_rate5m > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} in {{ $labels.job }} fail or time out."
      - alert: BatonQueueFull
        expr: baton:requests_refused:rate5m > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} are refused because a queue of {{ $labels.job }} is full.
      - alert: BatonTargetsMissed
        expr: baton:targets_missed:ratio_rate5m > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} at priority
            {{ $labels.priority }} miss their {{ $labels.latency }} target in {{ $labels.job }}.
      - alert: BatonLongWait
        expr: max by (job, model, priority) (baton_queue_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A request for {{ $labels.model }} at priority {{ $labels.priority }} has waited
            {{ $value | humanizeDuration }} in {{ $labels.job }}.
      - alert: BatonTooFewWorkers
        expr: baton:workers_lacking:count > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} wants {{ $value }} more {{ $labels.role }} workers in {{ $labels.job }}."
      - alert: BatonWorkerStalled
        expr: sum by (job, model, role) (baton_workers{health="stalled"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} worker of {{ $labels.model }} in {{ $labels.job }} is connected and makes no progress.
      - alert: BatonWorkWasted
        expr: baton:tokens_wasted:ratio_rate5m > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prefill for {{ $labels.model }} in {{ $labels.job }} is done twice."
      - alert: BatonTransfersFailing
        expr: baton:pulls_failed:ratio_rate5m > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the KV pulls for {{ $labels.model }} in {{ $labels.job }} fail."
      - alert: BatonSchedulerLagging
        expr: baton:loop_lag_seconds:p99_5m > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The scheduler of {{ $labels.job }} runs {{ $value | humanizeDuration }} late, and so do the tokens that it relays.
