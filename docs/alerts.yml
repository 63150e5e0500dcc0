# Prometheus alert rules for sagabox. They assume one `job` for each database.
# Every relay reports the same database figures, hence `max`.
groups:
  - name: sagabox
    rules:
      - alert: SagaboxNoLiveRelay
        # With several databases, add absent(sagabox_relays{job="..."}) for each.
        expr: max by (job) (sagabox_relays) == 0 or absent(sagabox_relays)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No relay is alive, or none can reach the database. Nothing is delivered.

      - alert: SagaboxBacklogIsOld
        expr: >-
          max by (job, lane) (sagabox_oldest_pending_seconds) > 300
          unless max by (job, lane) (sagabox_lane_paused) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "A message in {{ $labels.lane }} has waited {{ $value | humanizeDuration }}. See `relay status`."

      - alert: SagaboxDeadLetters
        expr: max by (job, lane) (sagabox_messages{state="dead"}) > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "Dead letters in {{ $labels.lane }}: {{ $value }}. See `relay dead list`."

      - alert: SagaboxStuckSagas
        expr: max by (job, saga) (sagabox_sagas{status="stuck"}) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "Stuck instances of {{ $labels.saga }}: {{ $value }}. See `relay sagas list --status stuck`."

      - alert: SagaboxLaneLeftPaused
        expr: max by (job, lane) (sagabox_lane_paused) == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.lane }} has been paused for over an hour."
