# Prometheus alert rules for servers that run with KVCANARY set. docs/runbook.md says what to do about each.
groups:
  - name: kvcanary
    rules:
      - alert: KvcanaryRequestsFailed
        expr: increase(kvcanary_requests_failed_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "Requests on {{ $labels.instance }} have ended with an error, after damage to the KV cache."

      - alert: KvcanaryDamageServed
        expr: >-
          sum without (reason) (increase(kvcanary_findings_total[10m])) > 0
          and ignoring (mode) kvcanary_guard_on{mode="log"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has a damaged KV cache and only logs it, so clients may get wrong text."

      - alert: KvcanaryHardware
        expr: increase(kvcanary_flipped_bits_total[1h]) + increase(kvcanary_blocks_worn_out_total[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: "On {{ $labels.instance }} a bit has flipped or a block keeps going bad. Suspect the GPU."

      - alert: KvcanaryDamage
        expr: increase(kvcanary_findings_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has found bad pages ({{ $labels.reason }}). Run kvcanary report on its log."

      - alert: KvcanaryGuardOff
        expr: kvcanary_guard_on == 0
        labels:
          severity: warning
        annotations:
          summary: "The guard on {{ $labels.instance }} is off. Restart the server."

      - alert: KvcanaryNotChecking
        expr: increase(kvcanary_steps_total[15m]) > 1000 and increase(kvcanary_slots_checked_total[15m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} takes steps, and none of them has checked a cached token."

      # Drop this one if some of your servers are meant to run unguarded.
      - alert: KvcanaryMissing
        expr: >-
          count by (job, instance) ({__name__=~"vllm:num_requests_running|sglang:num_running_reqs"})
          unless on (job, instance) kvcanary_guard_on
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} serves without kvcanary."
