groups:
  - name: onceward
    rules:
      - alert: OncewardToolErrors
        expr: |
          sum by (tool) (rate(onceward_tool_calls_total{outcome=~"error|unknown|invalid"}[10m]))
            / sum by (tool) (rate(onceward_tool_calls_total[10m])) > 0.2
        for: 10m
        annotations:
          summary: Over a fifth of the calls of {{ $labels.tool }} fail.

      - alert: OncewardModelErrors
        expr: |
          sum by (model) (rate(onceward_model_calls_total{outcome="failed"}[10m]))
            / sum by (model) (rate(onceward_model_calls_total[10m])) > 0.2
        for: 5m
        annotations:
          summary: Over a fifth of the requests to {{ $labels.model }} fail.

      - alert: OncewardTokenBurn
        expr: sum(increase(onceward_tokens_total[1h])) > 10e6
        annotations:
          summary: Over ten million tokens were used in an hour.

      # Every worker reports the whole namespace, so take the maximum and not the sum.
      - alert: OncewardStaleApproval
        expr: max(onceward_oldest_approval_seconds) > 4 * 3600
        annotations:
          summary: A call has waited over four hours. Run `onceward approvals`.

      # A counter first appears at 1, which `increase` does not see.
      - alert: OncewardUnknownEffect
        expr: |
          sum(
            (onceward_unknown_effects_total unless onceward_unknown_effects_total offset 30m)
            or increase(onceward_unknown_effects_total[30m])
          ) > 0
        annotations:
          summary: A write has an unknown outcome. Check it by hand.
