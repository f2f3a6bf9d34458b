{{- if and .Values.gateway.enabled .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "viewkeeper.gateway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod whose spool is full must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "viewkeeper.gateway.selector" . | nindent 6 }}
{{- end }}
