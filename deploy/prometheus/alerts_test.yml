rule_files: [alerts.yml]

tests:
  - name: a healthy deployment
    interval: 1m
    input_series:
      - {series: 'onceward_tool_calls_total{tool="refund",outcome="ok"}', values: 0+20x90}
      - {series: 'onceward_tool_calls_total{tool="refund",outcome="error"}', values: 0+1x90}
      - {series: 'onceward_model_calls_total{model="m",outcome="ok"}', values: 0+20x90}
      - {series: 'onceward_model_calls_total{model="m",outcome="failed"}', values: 0+1x90}
      - {series: onceward_tokens_total, values: 0+10000x90}
      - {series: onceward_oldest_approval_seconds, values: 0+60x90}
      - {series: onceward_unknown_effects_total, values: 1+0x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}

  - name: a troubled deployment
    interval: 1m
    input_series:
      - {series: 'onceward_tool_calls_total{tool="refund",outcome="ok"}', values: 0+1x90}
      - {series: 'onceward_tool_calls_total{tool="refund",outcome="error"}', values: 0+1x90}
      - {series: 'onceward_model_calls_total{model="m",outcome="failed"}', values: 0+1x90}
      - {series: onceward_tokens_total, values: 0+200000x90}
      - {series: onceward_oldest_approval_seconds, values: 12000+60x90}
      - {series: onceward_unknown_effects_total, values: _x70 1+0x20}
    alert_rule_test:
      - eval_time: 80m
        alertname: OncewardToolErrors
        exp_alerts:
          - exp_labels: {tool: refund}
            exp_annotations: {summary: Over a fifth of the calls of refund fail.}
      - eval_time: 80m
        alertname: OncewardModelErrors
        exp_alerts:
          - exp_labels: {model: m}
            exp_annotations: {summary: Over a fifth of the requests to m fail.}
      - eval_time: 80m
        alertname: OncewardTokenBurn
        exp_alerts:
          - exp_annotations: {summary: Over ten million tokens were used in an hour.}
      - eval_time: 80m
        alertname: OncewardStaleApproval
        exp_alerts:
          - exp_annotations: {summary: A call has waited over four hours. Run `onceward approvals`.}
      - eval_time: 80m
        alertname: OncewardUnknownEffect
        exp_alerts:
          - exp_annotations: {summary: A write has an unknown outcome. Check it by hand.}
