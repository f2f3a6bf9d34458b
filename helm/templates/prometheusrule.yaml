{{- /* Opens an alert. Takes the root, the alert's name and its summary, in which <label> stands for a label's value. */}}
{{- define "viewkeeper.alert" -}}
{{- $alerts := (index . 0).Values.alerts }}
{{- $name := index . 1 }}
{{- $page := ternary (index . 0).Values.gateway.runbookUrl $alerts.runbookUrl (hasPrefix "Gateway" $name) }}
{{- $rule := get $alerts.rules (untitle $name) -}}
alert: Viewkeeper{{ $name }}
for: {{ $rule.for }}
labels:
  {{- merge (dict "severity" $rule.severity) ($rule.labels | default dict) ($alerts.routingLabels | default dict) | toYaml | nindent 2 }}
annotations:
  summary: {{ regexReplaceAll "<(\\w+)>" (index . 2) "{{ $$labels.${1} }}" | quote }}
  runbook_url: {{ printf "%s#viewkeeper%s" $page (lower $name) | quote }}
{{- end }}

{{- if .Values.alerts.enabled }}
{{- $rules := .Values.alerts.rules }}
{{- $series := include "viewkeeper.series" . }}
{{- /* Every replica reports these for the whole pipeline, hence `max`. */}}
{{- $byPartition := "max by (namespace, pipeline, topic, partition)" }}
{{- $lag := printf "%s (viewkeeper_consumer_lag%s)" $byPartition $series }}
{{- $start := printf "%s (viewkeeper_log_start_offset%s)" $byPartition $series }}
{{- $checkpoint := printf "%s (viewkeeper_checkpoint_offset%s)" $byPartition $series }}
{{- $earlier := printf "%s (viewkeeper_checkpoint_offset%s offset 5m)" $byPartition $series }}
{{- $paused := printf "max by (namespace, pipeline, topic) (viewkeeper_topic_paused%s) == 1" $series }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "viewkeeper.metadataWith" (list . (include "viewkeeper.fullname" .) (include "viewkeeper.selector" .) .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: viewkeeper.{{ .Release.Namespace }}.{{ include "viewkeeper.pipeline" . }}
      rules:
        {{- if $rules.lagHigh.enabled }}
        - expr: sum without (partition) ({{ $lag }}) > {{ int64 $rules.lagHigh.records }}
          {{- include "viewkeeper.alert" (list . "LagHigh" "Pipeline <pipeline> is far behind on topic <topic>.") | nindent 10 }}
        {{- end }}
        {{- if $rules.noProgress.enabled }}
        - expr: |-
            {{ $lag }} > 0
            and {{ $checkpoint }} == {{ $earlier }}
            unless on (topic) {{ $paused }}
          {{- include "viewkeeper.alert" (list . "NoProgress" "Pipeline <pipeline> has records waiting in partition <partition> of <topic> and applies none.") | nindent 10 }}
        {{- end }}
        {{- if $rules.topicPaused.enabled }}
        - expr: {{ $paused }}
          {{- include "viewkeeper.alert" (list . "TopicPaused" "Pipeline <pipeline> has paused topic <topic>.") | nindent 10 }}
        {{- end }}
        {{- if $rules.viewStale.enabled }}
        - expr: max by (namespace, pipeline, view) (viewkeeper_view_staleness_seconds{{ $series }}) > {{ int64 $rules.viewStale.seconds }}
          {{- include "viewkeeper.alert" (list . "ViewStale" "View <view> of pipeline <pipeline> is stale.") | nindent 10 }}
        {{- end }}
        {{- /* The brackets allow for `helm upgrade --reuse-values`, which leaves out a new rule's defaults. */}}
        {{- if ($rules.projectionIncomplete).enabled }}
        - expr: max by (namespace, pipeline, projection) (viewkeeper_projection_incomplete{{ $series }}) == 1
          {{- include "viewkeeper.alert" (list . "ProjectionIncomplete" "Projection <projection> of pipeline <pipeline> is not known to equal its topic.") | nindent 10 }}
        {{- end }}
        {{- if ($rules.sourceSilent).enabled }}
        - expr: max by (namespace, pipeline, source) (viewkeeper_source_silent{{ $series }}) == 1
          {{- include "viewkeeper.alert" (list . "SourceSilent" "Source <source> of pipeline <pipeline> sends no heartbeats.") | nindent 10 }}
        {{- end }}
        {{- if ($rules.dataWarning).enabled }}
        - expr: max by (namespace, pipeline, code) (viewkeeper_warnings{{ $series }}) > 0
          {{- include "viewkeeper.alert" (list . "DataWarning" "Pipeline <pipeline> has data that is probably wrong: <code>.") | nindent 10 }}
        {{- end }}
        {{- if ($rules.documentsHeld).enabled }}
        - expr: max by (namespace, pipeline, view) (viewkeeper_view_held_documents{{ $series }}) > 0
          {{- include "viewkeeper.alert" (list . "DocumentsHeld" "View <view> of pipeline <pipeline> holds documents that it cannot build.") | nindent 10 }}
        {{- end }}
        {{- if ($rules.swapFailed).enabled }}
        - expr: max by (namespace, pipeline, view) (viewkeeper_view_swap{{ trimSuffix "}" $series }}, state="failed"}) == 1
          {{- include "viewkeeper.alert" (list . "SwapFailed" "The new definition of view <view> in pipeline <pipeline> cannot replace the old one.") | nindent 10 }}
        {{- end }}
        {{- if ($rules.specRefused).enabled }}
        - expr: max by (namespace, pipeline) (viewkeeper_spec_refused{{ $series }}) == 1
          {{- include "viewkeeper.alert" (list . "SpecRefused" "The pods of pipeline <pipeline> do not run what its resource says.") | nindent 10 }}
        {{- end }}
        {{- if $rules.restarting.enabled }}
        - expr: max by (namespace, pipeline, pod) (changes(viewkeeper_start_time_seconds{{ $series }}[30m])) >= {{ int64 $rules.restarting.restarts }}
          {{- include "viewkeeper.alert" (list . "Restarting" "Pod <pod> of pipeline <pipeline> keeps restarting.") | nindent 10 }}
        {{- end }}
        {{- if $rules.absent.enabled }}
        {{- /* Not `up`: a pod that answers but has no pipeline, or cannot read its state, is as good as absent. */}}
        - expr: absent(viewkeeper_topic_paused{{ $series }})
          {{- include "viewkeeper.alert" (list . "Absent" "No replica reports on pipeline <pipeline>.") | nindent 10 }}
        {{- end }}
        {{- if $rules.retentionRisk.enabled }}
        {{- /* A first load also has most of the log unread. It is safe while it moves and Kafka has deleted nothing. */}}
        - expr: |-
            100 * {{ $lag }} > {{ $rules.retentionRisk.unreadPercent }} * ({{ $lag }} + {{ $checkpoint }} - {{ $start }})
            and ({{ $start }} > 0 or {{ $checkpoint }} == {{ $earlier }})
          {{- include "viewkeeper.alert" (list . "RetentionRisk" "Kafka may delete records in partition <partition> of <topic> before pipeline <pipeline> has applied them.") | nindent 10 }}
        {{- end }}
        {{- if $rules.documentLarge.enabled }}
        - expr: max by (namespace, pipeline, view) (viewkeeper_view_document_max_bytes{{ $series }}) > {{ $rules.documentLarge.mebibytes }} * 1024 * 1024
          {{- include "viewkeeper.alert" (list . "DocumentLarge" "A document of view <view> in pipeline <pipeline> is close to MongoDB's limit of 16 MiB.") | nindent 10 }}
        {{- end }}
        {{- if $rules.eventsUnsent.enabled }}
        - expr: max by (namespace, pipeline) (viewkeeper_unsent_events_age_seconds{{ $series }}) > {{ int64 $rules.eventsUnsent.seconds }}
          {{- include "viewkeeper.alert" (list . "EventsUnsent" "Pipeline <pipeline> has events that have long waited for Kafka.") | nindent 10 }}
        {{- end }}
        {{- if .Values.gateway.enabled }}
        {{- $byPod := "max by (namespace, pipeline, pod)" }}
        {{- if $rules.gatewaySpoolOld.enabled }}
        - expr: {{ $byPod }} (viewkeeper_gateway_spool_age_seconds{{ $series }}) > {{ int64 $rules.gatewaySpoolOld.seconds }}
          {{- include "viewkeeper.alert" (list . "GatewaySpoolOld" "Gateway <pod> of pipeline <pipeline> holds records that have long waited for Kafka.") | nindent 10 }}
        {{- end }}
        {{- if $rules.gatewaySpoolFull.enabled }}
        - expr: |-
            {{ $byPod }} (100 * viewkeeper_gateway_spool_bytes{{ $series }} / viewkeeper_gateway_spool_max_bytes{{ $series }}) > {{ $rules.gatewaySpoolFull.percent }}
            or {{ $byPod }} (viewkeeper_gateway_spool_writable{{ $series }}) == 0
          {{- include "viewkeeper.alert" (list . "GatewaySpoolFull" "Gateway <pod> of pipeline <pipeline> has little or no room for records.") | nindent 10 }}
        {{- end }}
        {{- if $rules.gatewayTopicBlocked.enabled }}
        - expr: max by (namespace, pipeline, topic) (viewkeeper_gateway_topic_blocked{{ $series }}) == 1
          {{- include "viewkeeper.alert" (list . "GatewayTopicBlocked" "The gateway of pipeline <pipeline> cannot write to topic <topic>.") | nindent 10 }}
        {{- end }}
        {{- if $rules.gatewayAbsent.enabled }}
        - expr: absent(viewkeeper_gateway_spool_bytes{{ $series }})
          {{- include "viewkeeper.alert" (list . "GatewayAbsent" "No gateway of pipeline <pipeline> reports.") | nindent 10 }}
        {{- end }}
        {{- end }}
{{- end }}
