# promtool test rules alerts.test.yml
# Samples come at Prometheus's default interval. Instance v is a vLLM, which shows no fourstroke_tasks.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a deployment is named by its label, namespace, address or job
    interval: 1m
    input_series:
      - { series: 'fourstroke_tasks{job="pods", instance="a", namespace="team", deployment="own"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="pods", instance="b", namespace="team"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="pods", instance="c", kubernetes_namespace="old"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="llm", instance="d", service="gateway"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="llm", instance="d", service="scheduler"}', values: 1 stale }
      - { series: 'fourstroke_ready{job="llm", instance="d"}', values: 1x5 }
      - { series: 'fourstroke_leader{job="llm", instance="d"}', values: 1 stale }
      - { series: 'fourstroke_tasks{job="llm", instance="e"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="fourstroke-gateway", instance="f"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="workers", instance="g"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="fourstroke_detok_test", instance="h"}', values: 1x5 }
      - { series: 'fourstroke_tasks{job="scheduler_test", instance="i"}', values: 1x5 }
      - { series: 'up{job="llm", instance="v", deployment="own"}', values: 0x5 }
    promql_expr_test:
      - expr: group by (instance, deployment) (fourstroke:target)
        eval_time: 4m
        exp_samples:
          - { labels: '{instance="a", deployment="own"}', value: 1 }
          - { labels: '{instance="b", deployment="team"}', value: 1 }
          - { labels: '{instance="c", deployment="old"}', value: 1 }
          - { labels: '{instance="d", deployment="d"}', value: 1 }
          - { labels: '{instance="e", deployment="llm"}', value: 1 }
          - { labels: '{instance="f", deployment="fourstroke"}', value: 1 }
          - { labels: '{instance="g", deployment="fourstroke"}', value: 1 }
          - { labels: '{instance="h", deployment="fourstroke_test"}', value: 1 }
          - { labels: '{instance="i", deployment="fourstroke_test"}', value: 1 }

  - name: an outage of 150 s beside a deployment that serves, and one gateway of two
    interval: 1m
    input_series:
      - { series: 'fourstroke_tasks{job="prod", instance="a"}', values: 1x30 }
      - { series: 'fourstroke_tasks{job="prod", instance="b"}', values: 1x30 }
      - { series: 'fourstroke_tasks{job="test", instance="c"}', values: 1x30 }
      - { series: 'fourstroke_ready{job="prod", instance="a"}', values: 0x30 }
      - { series: 'fourstroke_ready{job="prod", instance="b"}', values: 1x4 0 1x4 0 0 1x17 }
      - { series: 'fourstroke_ready{job="test", instance="c"}', values: 1x30 }
    alert_rule_test:
      - { eval_time: 6m, alertname: FourstrokeNotServing }
      - eval_time: 10m
        alertname: FourstrokeProcessDown
        exp_alerts: &process-down
          - exp_labels: { severity: warning, deployment: prod, job: prod, instance: a }
            exp_annotations: { summary: "a is down or not ready, while another gateway serves." }
      - { eval_time: 12m, alertname: FourstrokeProcessDown }
      - eval_time: 12m
        alertname: FourstrokeNotServing
        exp_alerts: &not-serving
          - exp_labels: { severity: critical, deployment: prod }
            exp_annotations: &no-gateway { summary: No gateway would serve a request. GET /ready says why. }
      - { eval_time: 13m, alertname: FourstrokeNotServing }

  - name: a target that is down keeps its name for as long as it is listed
    interval: 1m
    input_series:
      - { series: 'fourstroke_tasks{job="prod", instance="a"}', values: 1 1 stale }
      - { series: 'up{job="prod", instance="a"}', values: 1 1 0x60 }
      - { series: 'fourstroke_tasks{job="prod", instance="b"}', values: 1x60 }
      - { series: 'fourstroke_ready{job="prod", instance="b"}', values: 1x60 }
    alert_rule_test:
      - { eval_time: 1h, alertname: FourstrokeProcessDown, exp_alerts: *process-down }

  - name: targets that vanish are missed, but not those that are replaced or renamed
    interval: 1m
    input_series:
      - { series: 'fourstroke_tasks{instance="a", namespace="prod"}', values: 1x4 stale }
      - { series: 'fourstroke_ready{instance="a", namespace="prod"}', values: 1x4 stale }
      - { series: 'fourstroke_tasks{instance="b", namespace="test"}', values: 1x4 stale }
      - { series: 'fourstroke_tasks{instance="c", namespace="test"}', values: 1x9 stale }
      - { series: 'fourstroke_ready{instance="c", namespace="test"}', values: 1x9 stale }
      - { series: 'fourstroke_tasks{instance="d", namespace="test"}', values: _x9 1x70 }
      - { series: 'fourstroke_ready{instance="d", namespace="test"}', values: _x9 1x70 }
      - { series: 'fourstroke_tasks{job="llm", instance="e"}', values: 1x4 stale }
      - { series: 'fourstroke_ready{job="llm", instance="e"}', values: 1x4 stale }
      - { series: 'fourstroke_tasks{job="llm", instance="e", deployment="named"}', values: _x4 1x70 }
      - { series: 'fourstroke_ready{job="llm", instance="e", deployment="named"}', values: _x4 1x70 }
    alert_rule_test:
      - { eval_time: 6m, alertname: FourstrokeNotServing, exp_alerts: *not-serving }
      - { eval_time: 1h, alertname: FourstrokeNotServing, exp_alerts: *not-serving }

  - name: no deployment at all
    interval: 1m
    alert_rule_test:
      - eval_time: 2m
        alertname: FourstrokeNotServing
        exp_alerts: [{ exp_labels: { severity: critical }, exp_annotations: *no-gateway }]

  - name: a new leader is no loss of a worker group
    interval: 1m
    input_series:
      - &a { series: 'fourstroke_tasks{job="prod", instance="a"}', values: 1x90 }
      - &b { series: 'fourstroke_tasks{job="prod", instance="b"}', values: 1x90 }
      - &c { series: 'fourstroke_tasks{job="test", instance="c"}', values: 1x90 }
      - { series: 'fourstroke_worker_groups{job="prod", instance="a"}', values: 2x5 0x20 }
      - { series: 'fourstroke_worker_groups{job="prod", instance="b"}', values: 0x4 2x9 1x10 }
      - { series: 'fourstroke_worker_groups{job="test", instance="c"}', values: 3x25 }
    alert_rule_test:
      - { eval_time: 14m, alertname: FourstrokeWorkerGroupLost }
      - eval_time: 17m
        alertname: FourstrokeWorkerGroupLost
        exp_alerts:
          - exp_labels: &warning { severity: warning, deployment: prod }
            exp_annotations: { summary: Fewer worker groups serve than did in the last day; 1 left. }

  - name: a server is not stalled while it is idle, or while its clients do not read
    interval: 1m
    input_series:
      - *a
      - *b
      - *c
      - { series: 'vllm:num_requests_running{job="prod", instance="a", model_name="m"}', values: 2x4 0x9 3x19 }
      - { series: 'fourstroke_paused_requests{job="prod", instance="a"}', values: 0x14 3x9 2x9 }
      - { series: 'vllm:num_requests_running{job="prod", instance="v", model_name="m"}', values: 5x35 }
      - { series: 'fourstroke_stage_seconds_count{job="prod", instance="b", stage="model"}', values: 0+100x4 400x30 }
      - { series: 'fourstroke_stage_seconds_count{job="test", instance="c", stage="model"}', values: 0+100x35 }
    alert_rule_test:
      - { eval_time: 4m, alertname: FourstrokeStalled }
      - { eval_time: 14m, alertname: FourstrokeStalled }
      - { eval_time: 24m, alertname: FourstrokeStalled }
      - eval_time: 28m
        alertname: FourstrokeStalled
        exp_alerts:
          - exp_labels: &critical { severity: critical, deployment: prod }
            exp_annotations: { summary: "Requests are running, but no worker has finished a step." }

  - name: aborts are no failures, and a neighbour's requests hide none
    interval: 1m
    input_series:
      - *a
      - *c
      - { series: 'vllm:request_success_total{job="prod", instance="a", finished_reason="abort"}', values: 0+100x30 }
      - { series: 'vllm:request_success_total{job="prod", instance="a", finished_reason="error"}', values: 0x15 5+5x14 }
      - { series: 'vllm:request_success_total{job="test", instance="c", finished_reason="stop"}', values: 0+9000x30 }
      - { series: 'vllm:request_success_total{job="prod", instance="v", finished_reason="stop"}', values: 0+9000x30 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeRequestsFailing }
      - eval_time: 28m
        alertname: FourstrokeRequestsFailing
        exp_alerts:
          - exp_labels: *critical
            exp_annotations: { summary: More than 1% of requests end in an error. }

  - name: failed probes, clients that leave and a stray caller are no refusals
    interval: 1m
    input_series:
      - *a
      - *c
      - { series: 'fourstroke_http_requests_total{job="prod", instance="a", method="POST", status="200"}', values: 0+100x40 }
      - { series: 'fourstroke_http_requests_total{job="prod", instance="a", method="POST", status="400"}', values: 0+3x40 }
      - { series: 'fourstroke_http_requests_total{job="prod", instance="a", method="POST", status="499"}', values: 0+20x40 }
      - { series: 'fourstroke_http_requests_total{job="prod", instance="a", method="POST", status="429"}', values: 0x20 20+20x19 }
      - { series: 'fourstroke_http_requests_total{job="prod", instance="a", method="GET", status="503"}', values: 0+900x40 }
      - { series: 'fourstroke_http_requests_total{job="test", instance="c", method="POST", status="401"}', values: 0+0.5x40 }
    alert_rule_test:
      - { eval_time: 20m, alertname: FourstrokeRefusingRequests }
      - eval_time: 35m
        alertname: FourstrokeRefusingRequests
        exp_alerts:
          - exp_labels: { severity: warning, deployment: prod, status: "429" }
            exp_annotations: { summary: More than 5% of requests are refused with 429. The gateway's log says why. }

  - name: one crash under many requests is not a series of crashes
    interval: 1m
    input_series:
      - *a
      - *b
      - *c
      - { series: 'fourstroke_recoveries_total{job="prod", instance="a", lost="detok"}', values: 0x2 200x4 400x20 }
      - { series: 'fourstroke_recoveries_total{job="prod", instance="b", lost="detok"}', values: 0x2 200x4 400x20 }
      - { series: 'fourstroke_recoveries_total{job="prod", instance="b", lost="worker"}', values: 0x2 1x4 2x4 3x4 4x9 }
      - { series: 'fourstroke_recoveries_total{job="test", instance="c", lost="worker"}', values: 0x4 1x4 2x20 }
    alert_rule_test:
      - { eval_time: 17m, alertname: FourstrokeKeepsRecovering }
      - eval_time: 22m
        alertname: FourstrokeKeepsRecovering
        exp_alerts:
          - exp_labels: { severity: warning, deployment: prod, lost: worker }
            exp_annotations: { summary: Requests keep losing a worker. }

  - name: a full cache matters only when its own requests wait
    interval: 1m
    input_series:
      - *a
      - *c
      - { series: 'vllm:kv_cache_usage_perc{job="prod", instance="a"}', values: 0.95x30 }
      - { series: 'vllm:num_requests_waiting{job="prod", instance="a"}', values: 0x15 4x15 }
      - { series: 'vllm:num_requests_waiting{job="test", instance="c"}', values: 4x30 }
      - { series: 'vllm:num_requests_waiting{job="prod", instance="v"}', values: 4x30 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeCacheFull }
      - eval_time: 28m
        alertname: FourstrokeCacheFull
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: { summary: "Requests are waiting for cache blocks. Add a worker group, or shorten contexts." }

  - name: first tokens become slow
    interval: 1m
    input_series:
      - *a
      - { series: 'vllm:time_to_first_token_seconds_bucket{job="prod", instance="a", le="20.0"}', values: 0+10x15 155+5x19 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{job="prod", instance="a", le="40.0"}', values: 0+10x35 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{job="prod", instance="a", le="+Inf"}', values: 0+10x35 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{job="prod", instance="v", le="+Inf"}', values: 0+10x35 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeSlowFirstToken }
      - eval_time: 32m
        alertname: FourstrokeSlowFirstToken
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: { summary: One request in twenty waits over 20 s for its first token. }

  - name: a worker begins to wait for steps
    interval: 1m
    input_series:
      - *a
      - { series: 'fourstroke_worker_idle_seconds_total{job="prod", instance="a"}', values: 0+1x15 45+30x19 }
    alert_rule_test:
      - { eval_time: 15m, alertname: FourstrokeWorkerStarved }
      - eval_time: 32m
        alertname: FourstrokeWorkerStarved
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: { summary: A worker waits for steps a fifth of the time. The scheduler or Redis is too slow. }

  - name: acceptance falls from 80% to 20%, which says nothing where drafts are few
    interval: 1m
    input_series:
      - *a
      - *c
      - { series: 'vllm:spec_decode_num_drafts_total{job="prod", instance="a"}', values: 0+1000x90 }
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{job="prod", instance="a", position="0"}
        values: 0+800x60 48200+200x29
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{job="prod", instance="a", position="1"}
        values: 0+600x30 18000x59
      - { series: 'vllm:spec_decode_num_drafts_total{job="test", instance="c"}', values: 0+10x90 }
      - series: vllm:spec_decode_num_accepted_tokens_per_pos_total{job="test", instance="c", position="0"}
        values: 0+8x60 482+2x29
    alert_rule_test:
      - { eval_time: 60m, alertname: FourstrokeDraftAcceptanceFell }
      - eval_time: 85m
        alertname: FourstrokeDraftAcceptanceFell
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: Drafts are accepted 30% less often than over the last day. The traffic or the weights have changed.

  - name: one gateway refuses the keys file, and the store of responses fills
    interval: 1m
    input_series:
      - *a
      - *b
      - { series: 'fourstroke_api_keys_file_ok{job="prod", instance="a"}', values: 1x20 }
      - { series: 'fourstroke_api_keys_file_ok{job="prod", instance="b"}', values: 1x9 0x10 }
      - { series: 'fourstroke_responses_not_stored_total{job="prod", instance="a"}', values: 0x9 1x10 }
    alert_rule_test:
      - { eval_time: 9m, alertname: FourstrokeKeysFileRefused }
      - { eval_time: 9m, alertname: FourstrokeResponsesNotStored }
      - eval_time: 12m
        alertname: FourstrokeKeysFileRefused
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: { summary: "A gateway refuses the keys file, so the old keys still hold. Its log names the line." }
      - eval_time: 12m
        alertname: FourstrokeResponsesNotStored
        exp_alerts:
          - exp_labels: *warning
            exp_annotations: { summary: "Responses are not being stored, so clients cannot continue from them." }
