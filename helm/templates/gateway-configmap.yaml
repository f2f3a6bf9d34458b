{{- if and .Values.gateway.enabled .Values.pipeline.spec }}
# With the pipeline in a file, the gateway starts without the API server.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "viewkeeper.gateway.metadata" . | nindent 2 }}
data:
  pipeline.yaml: |
    apiVersion: viewkeeper.dev/v1alpha1
    kind: Pipeline
    metadata:
      name: {{ include "viewkeeper.pipeline" . | quote }}
    spec: {{ toJson .Values.pipeline.spec }}
{{- end }}
