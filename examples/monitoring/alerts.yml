# Prometheus alert rules. Scrape `nightload serve` or `nightload run --follow --listen` as the job "nightload".
# alerts.test.yml tests them: promtool test rules alerts.test.yml
groups:
  - name: nightload
    rules:
      - alert: NightloadBehind
        # Fifteen minutes suits --follow. For scheduled loads, allow the interval plus the longest run.
        expr: nightload_lag_seconds > 15 * 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.package }} is {{ $value | humanizeDuration }} behind its source"

      - alert: NightloadNotLoading
        expr: nightload_state{state=~"gap|capture_stopped"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.package }} is in state {{ $labels.state }}; `nightload status` gives the remedy"

      - alert: NightloadNeverLoaded
        expr: nightload_state{state="never_loaded"} == 1
        for: 12h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.package }} has not finished its first load"

      - alert: NightloadRunFailed
        expr: nightload_last_run_success == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The last run of {{ $labels.package }} failed; `nightload history` says why"

      - alert: NightloadAboutToLoseChanges
        expr: nightload_retention_left_seconds < 12 * 3600 or nightload_retention_left_bytes < nightload_source_retained_bytes / 2
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The source of {{ $labels.package }} will soon forget changes that are not loaded"

      - alert: NightloadHoldsMuchLog
        expr: nightload_source_retained_bytes > 16 * 2 ^ 30
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The source keeps {{ $value | humanize1024 }}B of log for {{ $labels.package }}"

      - alert: NightloadCannotTell
        # The lag is not exported while it is unknown, so no other rule would fire.
        expr: nightload_up == 0 or up{job="nightload"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "nightload at {{ $labels.instance }}, its source or its warehouse does not answer"
