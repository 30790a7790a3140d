# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one ready gateway is enough
    interval: 1m
    input_series:
      - { series: 'fourstroke_ready{instance="a"}', values: 0x20 }
      - { series: 'fourstroke_ready{instance="b"}', values: 1x4 0 1x4 0x9 }
    alert_rule_test:
      - { eval_time: 10m, alertname: FourstrokeNotServing }
      - eval_time: 14m
        alertname: FourstrokeNotServing
        exp_alerts: &not-serving
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No gateway would serve a request. GET /ready says why. }

  - name: no gateway at all
    interval: 1m
    alert_rule_test:
      - { eval_time: 3m, alertname: FourstrokeNotServing, exp_alerts: *not-serving }

  - name: an idle server is not stalled
    interval: 1m
    input_series:
      - { series: vllm:num_requests_running, values: 2x4 0x9 3x9 }
      - { series: 'fourstroke_stage_seconds_count{stage="model"}', values: 0+100x4 400x19 }
    alert_rule_test:
      - { eval_time: 4m, alertname: FourstrokeStalled }
      - { eval_time: 14m, alertname: FourstrokeStalled }
      - eval_time: 18m
        alertname: FourstrokeStalled
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Requests are running, but no worker has finished a step." }

  - name: aborts are no failures
    interval: 1m
    input_series:
      - { series: 'vllm:request_success_total{finished_reason="abort"}', values: 0+100x30 }
      - { series: 'vllm:request_success_total{finished_reason="error"}', values: 0x15 5+5x14 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeRequestsFailing }
      - eval_time: 28m
        alertname: FourstrokeRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: More than 1% of requests end in an error. }

  - name: one crash under many requests is not a series of crashes
    interval: 15s
    input_series:
      - { series: 'fourstroke_recoveries_total{lost="detok"}', values: 0x9 200x90 }
      - { series: 'fourstroke_recoveries_total{lost="worker"}', values: 0x9 1x19 2x19 3x19 4x30 }
    alert_rule_test:
      - { eval_time: 10m, alertname: FourstrokeKeepsRecovering }
      - eval_time: 22m
        alertname: FourstrokeKeepsRecovering
        exp_alerts:
          - exp_labels: { severity: warning, lost: worker }
            exp_annotations: { summary: Requests keep losing a worker. }

  - name: a full cache matters only when requests wait
    interval: 1m
    input_series:
      - { series: vllm:kv_cache_usage_perc, values: 0.95x30 }
      - { series: vllm:num_requests_waiting, values: 0x15 4x15 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeCacheFull }
      - eval_time: 28m
        alertname: FourstrokeCacheFull
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Requests are waiting for cache blocks. Add a worker group, or shorten contexts." }

  - name: first tokens become slow
    interval: 1m
    input_series:
      - { series: 'vllm:time_to_first_token_seconds_bucket{le="20.0"}', values: 0+10x15 155+5x19 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{le="40.0"}', values: 0+10x35 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+10x35 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeSlowFirstToken }
      - eval_time: 32m
        alertname: FourstrokeSlowFirstToken
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: One request in twenty waits over 20 s for its first token. }

  - name: a worker begins to wait for steps
    interval: 1m
    input_series:
      - { series: fourstroke_worker_idle_seconds_total, values: 0+1x15 45+30x19 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeWorkerStarved }
      - eval_time: 32m
        alertname: FourstrokeWorkerStarved
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: A worker waits for steps a fifth of the time. The scheduler or Redis is too slow. }
