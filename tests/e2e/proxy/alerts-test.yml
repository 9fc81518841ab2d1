# For `promtool test rules`. Each series is good for an hour, and bad from then on.
rule_files:
  - ../../../config/alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: up{job="didbot-meter"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 62m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 63m
        exp_samples:
          - labels: '{alertname="DidbotMeterDown"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="pds"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 62m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 63m
        exp_samples:
          - labels: '{alertname="DidbotPdsDown"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="tokens"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 66m
        exp_samples:
          - labels: '{alertname="DidbotTokensFailing"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="store"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 62m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 63m
        exp_samples:
          - labels: '{alertname="DidbotStoreDown"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="journal"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 66m
        exp_samples:
          - labels: '{alertname="DidbotJournalDegraded"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="config"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples:
          - labels: '{alertname="DidbotReloadFailed"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_upstream_failures_total{error="UpstreamTimeout"}
        values: 0x60 60+60x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples:
          - labels: '{alertname="DidbotUpstreamFailures"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="shared"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples:
          - labels: '{alertname="DidbotSharedBucketRefusing"}'
            value: 1

  - interval: 1m
    input_series:
      - series: didbot_proxy_healthy{check="accounts"}
        values: 1x60 0x60
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples:
          - labels: '{alertname="DidbotTooManyAccounts"}'
            value: 1
