{{- with .Values.pipeline.spec }}
{{- $version := ($.Files.Get "crds/pipelines.yaml" | fromYaml).spec.versions | first }}
{{- include "viewkeeper.checkFields" (dict "value" . "schema" $version.schema.openAPIV3Schema.properties.spec "path" "pipeline.spec") }}
apiVersion: viewkeeper.dev/v1alpha1
kind: Pipeline
metadata:
  name: {{ include "viewkeeper.pipeline" $ | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "viewkeeper.labels" $ | nindent 4 }}
spec:
  {{- toYaml . | nindent 2 }}
{{- end }}
