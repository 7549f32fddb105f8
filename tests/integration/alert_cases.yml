# For `promtool test rules`. The model "well" is beside each sick one, and must raise nothing.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: requests
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{job="a", model="m", status="ok"}', values: 0+80x20}
      - {series: 'baton_requests_total{job="a", model="m", status="internal"}', values: 0+10x20}
      - {series: 'baton_requests_total{job="a", model="m", status="resource_exhausted"}', values: 0+10x20}
      - {series: 'baton_requests_total{job="a", model="well", status="ok"}', values: 0+99x20}
      - {series: 'baton_requests_total{job="a", model="well", status="cancelled"}', values: 0+50x20}
      - {series: 'baton_requests_total{job="a", model="well", status="internal"}', values: 0+1x20}
      - {series: 'baton_requests_total{job="a", model="well", status="resource_exhausted"}', values: 0x5 9x15}
      - {series: 'baton_targets_total{job="a", model="m", priority="0", latency="ttft", result="met"}', values: 0+75x20}
      - {series: 'baton_targets_total{job="a", model="m", priority="0", latency="ttft", result="missed"}', values: 0+25x20}
      - {series: 'baton_targets_total{job="a", model="well", priority="0", latency="ttft", result="met"}', values: 0+99x20}
      - {series: 'baton_targets_total{job="a", model="well", priority="0", latency="ttft", result="missed"}', values: 0+1x20}
      - {series: 'baton_queue_age_seconds{job="a", model="m", priority="5"}', values: 0+60x20}
      - {series: 'baton_queue_age_seconds{job="a", model="well", priority="5"}', values: 20x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: BatonRequestsFailing}
      - eval_time: 15m
        alertname: BatonRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: a, model: m}
            exp_annotations: {summary: 10% of the requests for m in a fail or time out.}
      - eval_time: 15m
        alertname: BatonQueueFull
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m}
            exp_annotations: {summary: Requests for m are refused because a queue of a is full.}
      - eval_time: 15m
        alertname: BatonTargetsMissed
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m, priority: "0", latency: ttft}
            exp_annotations: {summary: 25% of the requests for m at priority 0 miss their ttft target in a.}
      - eval_time: 15m
        alertname: BatonLongWait
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m, priority: "5"}
            exp_annotations: {summary: A request for m at priority 5 has waited 15m 0s in a.}

  - name: workers
    interval: 1m
    input_series:
      - {series: 'baton_ready{job="a", model="m"}', values: 0x40}
      # The same model in another cell neither hides this one's trouble nor shares it.
      - {series: 'baton_ready{job="b", model="m"}', values: 1x40}
      - {series: 'baton_workers{job="b", model="m", role="decode", health="healthy"}', values: 9x40}
      - {series: 'baton_workers_wanted{job="b", model="m", role="decode"}', values: 1x40}
      - {series: 'baton_ready{job="a", model="well"}', values: 1x33 0 1x6}
      - {series: 'baton_workers{job="a", model="m", role="decode", health="healthy"}', values: 2x40}
      - {series: 'baton_workers{job="a", model="m", role="decode", health="stalled"}', values: 1x40}
      - {series: 'baton_workers_wanted{job="a", model="m", role="decode"}', values: 5x40}
      - {series: 'baton_workers{job="a", model="well", role="mixed", health="healthy"}', values: 0x40}
      - {series: 'baton_workers_wanted{job="a", model="well", role="mixed"}', values: 4x40}
      - {series: 'baton_prefilled_tokens_total{job="a", model="m"}', values: 0+1000x40}
      - {series: 'baton_wasted_tokens_total{job="a", model="m"}', values: 0+500x40}
      - {series: 'baton_prefilled_tokens_total{job="a", model="well"}', values: 0x40}
      - {series: 'baton_wasted_tokens_total{job="a", model="well"}', values: 0x40}
      - {series: 'baton_transfer_seconds_count{job="a", model="m", kind="pull"}', values: 0+30x40}
      - {series: 'baton_transfer_seconds_count{job="a", model="m", kind="failed_pull"}', values: 0+10x40}
      - {series: 'baton_transfer_seconds_count{job="a", model="m", kind="swap_out"}', values: 0+900x40}
    alert_rule_test:
      - eval_time: 34m
        alertname: BatonModelNotReady
        exp_alerts:
          - exp_labels: {severity: critical, job: a, model: m}
            exp_annotations: {summary: The workers of m in a cannot serve a request from start to end.}
      - eval_time: 35m
        alertname: BatonTooFewWorkers
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m, role: decode}
            exp_annotations: {summary: m wants 3 more decode workers in a.}
      - eval_time: 35m
        alertname: BatonWorkerStalled
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m, role: decode}
            exp_annotations: {summary: A decode worker of m in a is connected and makes no progress.}
      - eval_time: 35m
        alertname: BatonWorkWasted
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m}
            exp_annotations: {summary: 50% of the prefill for m in a is done twice.}
      - eval_time: 35m
        alertname: BatonTransfersFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: a, model: m}
            exp_annotations: {summary: 25% of the KV pulls for m in a fail.}

  - name: schedulers
    interval: 1m
    input_series:
      - {series: 'baton_loop_lag_seconds_count{job="gone", instance="a"}', values: 0+600x5 stale}
      - {series: 'baton_loop_lag_seconds_count{job="well", instance="a"}', values: 0+600x5 stale}
      - {series: 'baton_loop_lag_seconds_count{job="well", instance="b"}', values: _x6 0+600x15}
      - {series: 'baton_loop_lag_seconds_bucket{job="slow", le="0.1"}', values: 0+0x20}
      - {series: 'baton_loop_lag_seconds_bucket{job="slow", le="+Inf"}', values: 0+600x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: BatonSchedulerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gone}
            exp_annotations: {summary: No scheduler of gone can be scraped.}
      - eval_time: 15m
        alertname: BatonSchedulerLagging
        exp_alerts:
          - exp_labels: {severity: warning, job: slow}
            exp_annotations: {summary: "The scheduler of slow runs 100ms late, and so do the tokens that it relays."}

  - name: a model that is forgotten
    interval: 1m
    input_series:
      - {series: 'baton_loop_lag_seconds_count{job="empty"}', values: 0+600x20}
      - {series: 'baton_ready{job="empty", model="m"}', values: 0x10 stale}
      - {series: 'baton_loop_lag_seconds_count{job="well"}', values: 0+600x20}
      - {series: 'baton_ready{job="well", model="m"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: BatonModelNotReady}
      - eval_time: 15m
        alertname: BatonNoModel
        exp_alerts:
          - exp_labels: {severity: critical, job: empty}
            exp_annotations: {summary: "The scheduler of empty has no worker, and knows no model."}
