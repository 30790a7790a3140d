groups:
  - name: fourstroke
    rules:
      - alert: FourstrokeNotServing
        expr: max(fourstroke_ready) == 0 or absent(fourstroke_ready)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway would serve a request. GET /ready says why.

      - alert: FourstrokeStalled
        expr: >-
          sum(vllm:num_requests_running) > 0
          and sum(increase(fourstroke_stage_seconds_count{stage="model"}[3m])) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Requests are running, but no worker has finished a step.

      - alert: FourstrokeRequestsFailing
        expr: >-
          sum(rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum(rate(vllm:request_success_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 1% of requests end in an error.

      - alert: FourstrokeKeepsRecovering
        expr: sum by (lost) (count_over_time((increase(fourstroke_recoveries_total[1m]) > 0)[30m:1m])) >= 4
        labels: { severity: warning }
        annotations:
          summary: Requests keep losing a {{ $labels.lost }}.

      - alert: FourstrokeCacheFull
        expr: max(vllm:kv_cache_usage_perc) > 0.9 and sum(vllm:num_requests_waiting) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests are waiting for cache blocks. Add a worker group, or shorten contexts.

      - alert: FourstrokeSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over 20 s for its first token.

      - alert: FourstrokeWorkerStarved
        expr: max(rate(fourstroke_worker_idle_seconds_total[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A worker waits for steps a fifth of the time. The scheduler or Redis is too slow.
