# Cases for `promtool test rules`, run by monitoring.rs on the chart's default rules for the release data/shop.
# Each test holds series that must fire beside similar ones that must not.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: lag adds up over partitions, and not over replicas
    interval: 1m
    input_series:
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="far",partition="0"}
        values: 60000x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="far",partition="1"}
        values: 60000x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="near",partition="0",pod="a"}
        values: 60000x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="near",partition="0",pod="b"}
        values: 60000x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="burst",partition="0"}
        values: 900000x5 0x15
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="other",topic="elsewhere",partition="0"}
        values: 900000x20
    alert_rule_test:
      - {alertname: ViewkeeperLagHigh, eval_time: 9m, exp_alerts: []}
      - alertname: ViewkeeperLagHigh
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, topic: far}
            exp_annotations:
              summary: Pipeline shop is far behind on topic far.
              runbook_url: docs/runbook.md#viewkeeperlaghigh

  - name: only waiting records with a standing checkpoint are no progress
    interval: 1m
    input_series:
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="stuck",partition="0"}
        values: 1+10x20
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="stuck",partition="0"}
        values: 50x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="slow",partition="0"}
        values: 1+10x20
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="slow",partition="0"}
        values: 50+1x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="idle",partition="0"}
        values: 0x20
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="idle",partition="0"}
        values: 50x20
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="paused",partition="0"}
        values: 1+10x20
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="paused",partition="0"}
        values: 50x20
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="paused"}
        values: 1x20
    alert_rule_test:
      - {alertname: ViewkeeperNoProgress, eval_time: 9m, exp_alerts: []}
      - alertname: ViewkeeperNoProgress
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, topic: stuck, partition: "0"}
            exp_annotations:
              summary: Pipeline shop has records waiting in partition 0 of stuck and applies none.
              runbook_url: docs/runbook.md#viewkeepernoprogress

  - name: a projection that stays incomplete is one alert, though its code changes
    interval: 1m
    input_series:
      - series: viewkeeper_projection_incomplete{namespace="data",pipeline="shop",projection="half",code="FD_RTVU_E2013"}
        values: 1x3 stale
      - series: viewkeeper_projection_incomplete{namespace="data",pipeline="shop",projection="half",code="FD_RTVU_E2006"}
        values: _x4 1x10
      - series: viewkeeper_projection_incomplete{namespace="data",pipeline="shop",projection="brief",code="FD_RTVU_E2009"}
        values: 1x2 stale
      - series: viewkeeper_projection_incomplete{namespace="data",pipeline="shop",projection="whole"}
        values: 0x15
    alert_rule_test:
      - {alertname: ViewkeeperProjectionIncomplete, eval_time: 4m, exp_alerts: []}
      - alertname: ViewkeeperProjectionIncomplete
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, projection: half}
            exp_annotations:
              summary: Projection half of pipeline shop is not known to equal its topic.
              runbook_url: docs/runbook.md#viewkeeperprojectionincomplete

  - name: only a source without heartbeats is silent
    interval: 1m
    input_series:
      - series: viewkeeper_source_silent{namespace="data",pipeline="shop",source="dead"}
        values: 0x4 1x10
      - series: viewkeeper_source_silent{namespace="data",pipeline="shop",source="alive"}
        values: 0x15
    alert_rule_test:
      - {alertname: ViewkeeperSourceSilent, eval_time: 4m, exp_alerts: []}
      - alertname: ViewkeeperSourceSilent
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, source: dead}
            exp_annotations:
              summary: Source dead of pipeline shop sends no heartbeats.
              runbook_url: docs/runbook.md#viewkeepersourcesilent

  - name: a warning alerts while it stands
    interval: 1m
    input_series:
      - series: viewkeeper_warnings{namespace="data",pipeline="shop",code="FD_RTVU_W5002"}
        values: 1x8 0x5
    alert_rule_test:
      - alertname: ViewkeeperDataWarning
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, code: FD_RTVU_W5002}
            exp_annotations:
              summary: "Pipeline shop has data that is probably wrong: FD_RTVU_W5002."
              runbook_url: docs/runbook.md#viewkeeperdatawarning
      - {alertname: ViewkeeperDataWarning, eval_time: 11m, exp_alerts: []}

  - name: held documents alert until the last is healed
    interval: 1m
    input_series:
      - series: viewkeeper_view_held_documents{namespace="data",pipeline="shop",view="tenants"}
        values: 3x4 1x4 0x5
    alert_rule_test:
      - alertname: ViewkeeperDocumentsHeld
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, view: tenants}
            exp_annotations:
              summary: View tenants of pipeline shop holds documents that it cannot build.
              runbook_url: docs/runbook.md#viewkeeperdocumentsheld
      - {alertname: ViewkeeperDocumentsHeld, eval_time: 12m, exp_alerts: []}

  - name: a swap alerts when it fails, and not when it is slow
    interval: 1m
    input_series:
      - series: viewkeeper_view_swap{namespace="data",pipeline="shop",view="broken",state="failed"}
        values: 1x10
      - series: viewkeeper_view_swap{namespace="data",pipeline="shop",view="large",state="building"}
        values: 1x10
    alert_rule_test:
      - {alertname: ViewkeeperSwapFailed, eval_time: 3m, exp_alerts: []}
      - alertname: ViewkeeperSwapFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, view: broken}
            exp_annotations:
              summary: The new definition of view broken in pipeline shop cannot replace the old one.
              runbook_url: docs/runbook.md#viewkeeperswapfailed

  - name: a paused topic is one alert, however many replicas report it
    interval: 1m
    input_series:
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="bad",pod="a"}
        values: 0x4 1x10
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="bad",pod="b"}
        values: 0x4 1x10
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="good",pod="a"}
        values: 0x15
    alert_rule_test:
      - {alertname: ViewkeeperTopicPaused, eval_time: 4m, exp_alerts: []}
      - alertname: ViewkeeperTopicPaused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, topic: bad}
            exp_annotations:
              summary: Pipeline shop has paused topic bad.
              runbook_url: docs/runbook.md#viewkeepertopicpaused

  - name: a view that keeps ageing is stale
    interval: 1m
    input_series:
      - series: viewkeeper_view_staleness_seconds{namespace="data",pipeline="shop",view="old"}
        values: 0+60x20
      - series: viewkeeper_view_staleness_seconds{namespace="data",pipeline="shop",view="fresh"}
        values: 2x20
    alert_rule_test:
      - {alertname: ViewkeeperViewStale, eval_time: 10m, exp_alerts: []}
      - alertname: ViewkeeperViewStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, view: old}
            exp_annotations:
              summary: View old of pipeline shop is stale.
              runbook_url: docs/runbook.md#viewkeeperviewstale

  - name: three restarts are a loop, and one restart or a new pod is not
    interval: 1m
    input_series:
      - series: viewkeeper_start_time_seconds{namespace="data",pipeline="shop",pod="looping"}
        values: 1 1 2 2 3 3 4 4 4
      - series: viewkeeper_start_time_seconds{namespace="data",pipeline="shop",pod="once"}
        values: 1 1 2 2 2 2 2 2 2
      - series: viewkeeper_start_time_seconds{namespace="data",pipeline="shop",pod="new"}
        values: _ _ _ _ 5 5 5 5 5
    alert_rule_test:
      - {alertname: ViewkeeperRestarting, eval_time: 5m, exp_alerts: []}
      - alertname: ViewkeeperRestarting
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, pod: looping}
            exp_annotations:
              summary: Pod looping of pipeline shop keeps restarting.
              runbook_url: docs/runbook.md#viewkeeperrestarting

  - name: a pipeline is absent once its last replica is gone
    interval: 1m
    input_series:
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="t",pod="a"}
        values: 0x2 stale
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="t",pod="b"}
        values: 0x10 stale
      # These do not stand in for it: a pod without a pipeline, and another pipeline.
      - series: viewkeeper_start_time_seconds{namespace="data",pipeline="shop",pod="c"}
        values: 1x20
      - series: viewkeeper_topic_paused{namespace="data",pipeline="other",topic="t"}
        values: 0x20
    alert_rule_test:
      - {alertname: ViewkeeperAbsent, eval_time: 10m, exp_alerts: []}
      - alertname: ViewkeeperAbsent
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop}
            exp_annotations:
              summary: No replica reports on pipeline shop.
              runbook_url: docs/runbook.md#viewkeeperabsent

  - name: retention is a risk near the start of a log that is trimmed, or in which nothing moves
    interval: 1m
    input_series:
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="chased",partition="0"}
        values: 900x30
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="chased",partition="0"}
        values: 1100+10x30
      - series: viewkeeper_log_start_offset{namespace="data",pipeline="shop",topic="chased",partition="0"}
        values: 1000+10x30
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="stopped",partition="0"}
        values: 900x30
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="stopped",partition="0"}
        values: 100x30
      - series: viewkeeper_log_start_offset{namespace="data",pipeline="shop",topic="stopped",partition="0"}
        values: 0x30
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="loading",partition="0"}
        values: 900x30
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="loading",partition="0"}
        values: 10+1x30
      - series: viewkeeper_log_start_offset{namespace="data",pipeline="shop",topic="loading",partition="0"}
        values: 0x30
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="healthy",partition="0"}
        values: 50x30
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="healthy",partition="0"}
        values: 1950+10x30
      - series: viewkeeper_log_start_offset{namespace="data",pipeline="shop",topic="healthy",partition="0"}
        values: 1000+10x30
      - series: viewkeeper_consumer_lag{namespace="data",pipeline="shop",topic="emptied",partition="0"}
        values: 0x30
      - series: viewkeeper_checkpoint_offset{namespace="data",pipeline="shop",topic="emptied",partition="0"}
        values: 1000x30
      - series: viewkeeper_log_start_offset{namespace="data",pipeline="shop",topic="emptied",partition="0"}
        values: 1000x30
    alert_rule_test:
      - {alertname: ViewkeeperRetentionRisk, eval_time: 14m, exp_alerts: []}
      - alertname: ViewkeeperRetentionRisk
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, topic: chased, partition: "0"}
            exp_annotations:
              summary: Kafka may delete records in partition 0 of chased before pipeline shop has applied them.
              runbook_url: docs/runbook.md#viewkeeperretentionrisk
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, topic: stopped, partition: "0"}
            exp_annotations:
              summary: Kafka may delete records in partition 0 of stopped before pipeline shop has applied them.
              runbook_url: docs/runbook.md#viewkeeperretentionrisk

  - name: a document grows towards the limit
    interval: 1m
    input_series:
      - series: viewkeeper_view_document_max_bytes{namespace="data",pipeline="shop",view="big"}
        values: 10000000+1000000x5
      - series: viewkeeper_view_document_max_bytes{namespace="data",pipeline="shop",view="small"}
        values: 4000x5
    alert_rule_test:
      - {alertname: ViewkeeperDocumentLarge, eval_time: 2m, exp_alerts: []}
      - alertname: ViewkeeperDocumentLarge
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, view: big}
            exp_annotations:
              summary: A document of view big in pipeline shop is close to MongoDB's limit of 16 MiB.
              runbook_url: docs/runbook.md#viewkeeperdocumentlarge

  - name: events that wait long
    interval: 1m
    input_series:
      - series: viewkeeper_unsent_events_age_seconds{namespace="data",pipeline="shop"}
        values: 0+60x10
    alert_rule_test:
      - {alertname: ViewkeeperEventsUnsent, eval_time: 5m, exp_alerts: []}
      - alertname: ViewkeeperEventsUnsent
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop}
            exp_annotations:
              summary: Pipeline shop has events that have long waited for Kafka.
              runbook_url: docs/runbook.md#viewkeepereventsunsent

  - name: a record that waits long in a gateway's spool, and not one that waits out a restart
    interval: 1m
    input_series:
      - series: viewkeeper_gateway_spool_age_seconds{namespace="data",pipeline="shop",pod="stuck",topic="a"}
        values: 0+60x20
      - series: viewkeeper_gateway_spool_age_seconds{namespace="data",pipeline="shop",pod="stuck",topic="b"}
        values: 0+60x20
      - series: viewkeeper_gateway_spool_age_seconds{namespace="data",pipeline="shop",pod="brief",topic="a"}
        values: 0+60x4 0x15
    alert_rule_test:
      - {alertname: ViewkeeperGatewaySpoolOld, eval_time: 5m, exp_alerts: []}
      - alertname: ViewkeeperGatewaySpoolOld
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: data, pipeline: shop, pod: stuck}
            exp_annotations:
              summary: Gateway stuck of pipeline shop holds records that have long waited for Kafka.
              runbook_url: docs/gateway.md#viewkeepergatewayspoolold

  - name: a spool near its limit or on a full disk, and not one that is half full
    interval: 1m
    input_series:
      - series: viewkeeper_gateway_spool_bytes{namespace="data",pipeline="shop",pod="filling"}
        values: 0+100x10
      - series: viewkeeper_gateway_spool_max_bytes{namespace="data",pipeline="shop",pod="filling"}
        values: 1000x10
      - series: viewkeeper_gateway_spool_bytes{namespace="data",pipeline="shop",pod="half"}
        values: 500x10
      - series: viewkeeper_gateway_spool_max_bytes{namespace="data",pipeline="shop",pod="half"}
        values: 1000x10
      - series: viewkeeper_gateway_spool_writable{namespace="data",pipeline="shop",pod="half"}
        values: 1x10
      - series: viewkeeper_gateway_spool_writable{namespace="data",pipeline="shop",pod="disk"}
        values: 1x7 0x2
    alert_rule_test:
      - {alertname: ViewkeeperGatewaySpoolFull, eval_time: 7m, exp_alerts: []}
      - alertname: ViewkeeperGatewaySpoolFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, pod: filling}
            exp_annotations:
              summary: Gateway filling of pipeline shop has little or no room for records.
              runbook_url: docs/gateway.md#viewkeepergatewayspoolfull
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, pod: disk}
            exp_annotations:
              summary: Gateway disk of pipeline shop has little or no room for records.
              runbook_url: docs/gateway.md#viewkeepergatewayspoolfull

  - name: a topic that stays blocked, and not one that is created a moment late
    interval: 1m
    input_series:
      - series: viewkeeper_gateway_topic_blocked{namespace="data",pipeline="shop",pod="a",topic="denied"}
        values: 1x10
      - series: viewkeeper_gateway_topic_blocked{namespace="data",pipeline="shop",pod="a",topic="late"}
        values: 1 1 0x8
    alert_rule_test:
      - {alertname: ViewkeeperGatewayTopicBlocked, eval_time: 1m, exp_alerts: []}
      - alertname: ViewkeeperGatewayTopicBlocked
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop, topic: denied}
            exp_annotations:
              summary: The gateway of pipeline shop cannot write to topic denied.
              runbook_url: docs/gateway.md#viewkeepergatewaytopicblocked

  - name: neither the updater nor another pipeline's gateway stands in for the gateway
    interval: 1m
    input_series:
      - series: viewkeeper_gateway_spool_bytes{namespace="data",pipeline="shop",pod="a"}
        values: 0x9 stale
      - series: viewkeeper_gateway_spool_bytes{namespace="data",pipeline="other",pod="b"}
        values: 0x20
      - series: viewkeeper_topic_paused{namespace="data",pipeline="shop",topic="t"}
        values: 0x20
    alert_rule_test:
      - {alertname: ViewkeeperGatewayAbsent, eval_time: 12m, exp_alerts: []}
      - alertname: ViewkeeperGatewayAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop}
            exp_annotations:
              summary: No gateway of pipeline shop reports.
              runbook_url: docs/gateway.md#viewkeepergatewayabsent

  - name: a refusal counts once it has outlasted a rolling update
    interval: 1m
    input_series:
      - series: viewkeeper_spec_refused{namespace="data",pipeline="shop",pod="old"}
        values: 1 1 stale
      - series: viewkeeper_spec_refused{namespace="data",pipeline="shop",pod="new"}
        values: 0x5 1x10
    alert_rule_test:
      - {alertname: ViewkeeperSpecRefused, eval_time: 3m, exp_alerts: []}
      - alertname: ViewkeeperSpecRefused
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, pipeline: shop}
            exp_annotations:
              summary: The pods of pipeline shop do not run what its resource says.
              runbook_url: docs/runbook.md#viewkeeperspecrefused
