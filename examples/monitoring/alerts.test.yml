rule_files: [alerts.yml]

evaluation_interval: 1m
tests:
  - name: a healthy package raises nothing
    interval: 1m
    input_series:
      - { series: 'nightload_up{package="shop"}', values: 1+0x30 }
      - { series: 'nightload_lag_seconds{package="shop"}', values: 2+0x30 }
      - { series: 'nightload_state{package="shop",state="ok"}', values: 1+0x30 }
      - { series: 'nightload_state{package="shop",state="gap"}', values: 0+0x30 }
      - { series: 'nightload_last_run_success{package="shop"}', values: 1+0x30 }
      - { series: 'nightload_retention_left_bytes{package="shop"}', values: 9000+0x30 }
      - { series: 'nightload_source_retained_bytes{package="shop"}', values: 1000+0x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: each kind of trouble raises its own alert
    interval: 1m
    input_series:
      - { series: 'nightload_lag_seconds{package="late"}', values: 0+60x30 }
      - { series: 'nightload_state{package="lost",state="gap"}', values: 1+0x30 }
      - { series: 'nightload_last_run_success{package="failed"}', values: 0+0x30 }
      - { series: 'nightload_retention_left_bytes{package="full"}', values: 1000+0x30 }
      - { series: 'nightload_source_retained_bytes{package="full"}', values: 20000000000+0x30 }
      - { series: 'nightload_up{package="down"}', values: 0+0x30 }
    promql_expr_test:
      - expr: count by (alertname, package) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="NightloadBehind",package="late"}', value: 1 }
          - { labels: '{alertname="NightloadNotLoading",package="lost"}', value: 1 }
          - { labels: '{alertname="NightloadRunFailed",package="failed"}', value: 1 }
          - { labels: '{alertname="NightloadAboutToLoseChanges",package="full"}', value: 1 }
          - { labels: '{alertname="NightloadHoldsMuchLog",package="full"}', value: 1 }
          - { labels: '{alertname="NightloadCannotTell",package="down"}', value: 1 }
