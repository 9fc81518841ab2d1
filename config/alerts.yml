# Prometheus alert rules for didbot-meter. Add this file to `rule_files`.
# They expect a scrape job named didbot-meter.
groups:
  - name: didbot-meter
    rules:
      - alert: DidbotMeterDown
        expr: up{job="didbot-meter"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The proxy does not answer.
          description: Unless only its admin listener is out of reach, no request gets to the PDS.

      - alert: DidbotPdsDown
        expr: didbot_proxy_healthy{check="pds"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The PDS does not answer the proxy.
          description: Check the PDS, and proxy.upstream.

      - alert: DidbotTokensFailing
        expr: didbot_proxy_healthy{check="tokens"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No token verifies.
          description: Check that the proxy has the PDS_JWT_SECRET of the PDS.

      - alert: DidbotStoreDown
        expr: didbot_proxy_healthy{check="store"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The store that keeps the budgets does not answer.
          description: store.on_failure decides what happens to writes meanwhile.

      - alert: DidbotJournalDegraded
        expr: didbot_proxy_healthy{check="journal"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The journal has a problem.
          description: /health names it. Writes are still metered.

      - alert: DidbotReloadFailed
        expr: didbot_proxy_healthy{check="config"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The last reload failed.
          description: The proxy runs on the earlier config, and a restart would fail. The status page has the error.

      - alert: DidbotUpstreamFailures
        expr: sum without (error) (rate(didbot_proxy_upstream_failures_total[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests keep getting 502 or 504.
          description: The PDS hangs up on them, or is too slow.

      - alert: DidbotSharedBucketRefusing
        expr: didbot_proxy_healthy{check="shared"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A shared bucket keeps refusing users who have taken little of it.
          description: /health names the bucket, and the status page shows who writes most.

      - alert: DidbotTooManyAccounts
        expr: didbot_proxy_healthy{check="accounts"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The PDS has more active accounts than proxy.relay_accounts.
          description: The relay drops the posts of those past its limit. Look for a flood of sign-ups, or ask for more.
