{{- if .Values.keda.enabled }}
{{- if eq .Values.replicaMode "standby" }}
{{- fail "keda.enabled needs replicaMode: shared, since more standbys would not reduce lag" }}
{{- end }}
{{- range (.Values.pipeline.spec).sources }}
{{- if .transactionTopic }}
{{- fail "keda.enabled does not go with a transactionTopic, since one replica then does all the work" }}
{{- end }}
{{- end }}
{{- $keda := .Values.keda }}
{{- $series := include "viewkeeper.series" . }}
{{- if gt (int $keda.minReplicas) (int $keda.maxReplicas) }}
{{- fail "keda.minReplicas is above keda.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "viewkeeper.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "viewkeeper.fullname" . | quote }}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "keda.enabled needs keda.prometheusUrl" $keda.prometheusUrl | quote }}
        threshold: {{ $keda.lagPerReplica | int64 | quote }}
        query: >-
          sum(max by (topic, partition) (viewkeeper_consumer_lag{{ $series }})
          unless on (topic) viewkeeper_topic_paused{{ $series }} == 1)
        {{- with $keda.authModes }}
        authModes: {{ . | quote }}
        {{- end }}
      {{- with $keda.authenticationRef }}
      authenticationRef:
        name: {{ . | quote }}
      {{- end }}
{{- end }}
