# Every rate here has two samples even if a scrape at Prometheus's default interval, 1m, is missed.
groups:
  - name: fourstroke
    rules:
      # 1 for each target of fourstroke, with the name of its deployment. The alerts and the dashboard read every
      # series through it, which leaves out those of a vLLM or any other neighbour. The first line that fits wins:
      # the target's own label; its Kubernetes namespace; the address of a `serve`, whose one page holds all four
      # services; its job, less the name of a service; and for a target that is down, the name that it had.
      # A target's own label is dropped before each join, since for a while after a change it has both values.
      - record: fourstroke:target
        expr: |
          topk by (job, instance) (1, group by (job, instance, deployment) (
            fourstroke_tasks{deployment!=""}
            or on (job, instance) label_join(
              fourstroke_tasks{deployment="", namespace!=""}, "deployment", "", "namespace"
            )
            or on (job, instance) label_join(
              fourstroke_tasks{deployment="", kubernetes_namespace!=""}, "deployment", "", "kubernetes_namespace"
            )
            or on (job, instance) label_join(
              fourstroke_ready{deployment=""} and last_over_time(fourstroke_leader[10m]), "deployment", "", "instance"
            )
            or on (job, instance) label_replace(
              label_replace(
                label_join(fourstroke_tasks{deployment=""}, "deployment", "", "job"),
                "deployment", "$1$2", "job", "(?:(.*)[-_/])?(?:gateway|scheduler|worker|detok)s?([-_/].*)?"
              ),
              "deployment", "fourstroke$1", "deployment", "([-_/].*)?"
            )
            or on (job, instance) (fourstroke:target and on (job, instance) up == 0)
          ))

      # A deployment whose targets have vanished counts as 0 for a day, unless they only took another name.
      - record: deployment:fourstroke_ready:max
        expr: |
          max by (deployment) (
            max without (deployment) (fourstroke_ready)
            * on (job, instance) group_left (deployment) fourstroke:target
          )
          or 0 * group by (deployment) (fourstroke:target or on (job, instance) last_over_time(fourstroke:target[1d]))

      # Not a sum, which would count the groups twice if the lease moved between two scrapes.
      - record: deployment:fourstroke_worker_groups:max
        expr: |
          max by (deployment) (
            max without (deployment) (fourstroke_worker_groups)
            * on (job, instance) group_left (deployment) fourstroke:target
          )

      - record: deployment_status:fourstroke_posts:rate5m
        expr: |
          sum by (deployment, status) (
            sum without (deployment) (rate(fourstroke_http_requests_total{method="POST"}[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          )

      - record: deployment_reason:fourstroke_finished:rate5m
        expr: |
          sum by (deployment, finished_reason) (
            sum without (deployment) (rate(vllm:request_success_total[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          )

      # Only first drafts are judged, because the number of drafts in a step follows the load.
      - record: deployment:fourstroke_first_drafts:rate5m
        expr: |
          sum by (deployment) (
            sum without (deployment) (rate(vllm:spec_decode_num_drafts_total[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          )

      - record: deployment:fourstroke_first_drafts_accepted:rate5m
        expr: |
          sum by (deployment) (
            sum without (deployment) (rate(vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"}[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          )

      - alert: FourstrokeNotServing
        expr: deployment:fourstroke_ready:max == 0 or absent(deployment:fourstroke_ready:max)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No gateway would serve a request. GET /ready says why.

      # This is also what fires if two deployments share a name, and one of them is down.
      - alert: FourstrokeProcessDown
        expr: |
          fourstroke:target and on (job, instance) (up == 0 or fourstroke_ready == 0)
          and on (deployment) deployment:fourstroke_ready:max == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is down or not ready, while another gateway serves."

      - alert: FourstrokeWorkerGroupLost
        expr: deployment:fourstroke_worker_groups:max < max_over_time(deployment:fourstroke_worker_groups:max[1d])
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Fewer worker groups serve than did in the last day; {{ $value }} left.

      # A paused request runs no step until its client reads on.
      - alert: FourstrokeStalled
        expr: |
          sum by (deployment) (
            sum without (deployment) (vllm:num_requests_running - ignoring (model_name) fourstroke_paused_requests > 0)
            * on (job, instance) group_left (deployment) fourstroke:target
          )
          and sum by (deployment) (
            sum without (deployment) (increase(fourstroke_stage_seconds_count{stage="model"}[3m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          ) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Requests are running, but no worker has finished a step.

      - alert: FourstrokeRequestsFailing
        expr: |
          sum by (deployment) (deployment_reason:fourstroke_finished:rate5m{finished_reason="error"})
          / sum by (deployment) (deployment_reason:fourstroke_finished:rate5m) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than 1% of requests end in an error.

      - alert: FourstrokeRefusingRequests
        expr: |
          (deployment_status:fourstroke_posts:rate5m{status=~"[45]..", status!="499"} > 1 / 60)
          / on (deployment) group_left sum by (deployment) (deployment_status:fourstroke_posts:rate5m) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: More than 5% of requests are refused with {{ $labels.status }}. The gateway's log says why.

      - alert: FourstrokeKeepsRecovering
        expr: |
          count_over_time(
            group by (deployment, lost) (
              sum without (deployment) (fourstroke_recoveries_total > fourstroke_recoveries_total offset 1m)
              * on (job, instance) group_left (deployment) fourstroke:target
            )[30m:1m]
          ) >= 4
        labels: { severity: warning }
        annotations:
          summary: Requests keep losing a {{ $labels.lost }}.

      - alert: FourstrokeCacheFull
        expr: |
          max by (deployment) (
            max without (deployment) (vllm:kv_cache_usage_perc)
            * on (job, instance) group_left (deployment) fourstroke:target
          ) > 0.9
          and sum by (deployment) (
            max without (deployment) (vllm:num_requests_waiting)
            * on (job, instance) group_left (deployment) fourstroke:target
          ) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests are waiting for cache blocks. Add a worker group, or shorten contexts.

      - alert: FourstrokeSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (deployment, le) (
            sum without (deployment) (rate(vllm:time_to_first_token_seconds_bucket[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          )) > 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over 20 s for its first token.

      - alert: FourstrokeWorkerStarved
        expr: |
          max by (deployment) (
            max without (deployment) (rate(fourstroke_worker_idle_seconds_total[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          ) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A worker waits for steps a fifth of the time. The scheduler or Redis is too slow.

      - alert: FourstrokeDraftAcceptanceFell
        expr: |
          deployment:fourstroke_first_drafts_accepted:rate5m / (deployment:fourstroke_first_drafts:rate5m > 1)
          < 0.7 * sum_over_time(deployment:fourstroke_first_drafts_accepted:rate5m[1d])
            / sum_over_time(deployment:fourstroke_first_drafts:rate5m[1d])
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Drafts are accepted 30% less often than over the last day. The traffic or the weights have changed.

      - alert: FourstrokeKeysFileRefused
        expr: |
          min by (deployment) (
            min without (deployment) (fourstroke_api_keys_file_ok)
            * on (job, instance) group_left (deployment) fourstroke:target
          ) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A gateway refuses the keys file, so the old keys still hold. Its log names the line.

      - alert: FourstrokeResponsesNotStored
        expr: |
          sum by (deployment) (
            sum without (deployment) (rate(fourstroke_responses_not_stored_total[5m]))
            * on (job, instance) group_left (deployment) fourstroke:target
          ) > 0
        labels: { severity: warning }
        annotations:
          summary: Responses are not being stored, so clients cannot continue from them.
