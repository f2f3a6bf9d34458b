{{- define "viewkeeper.fullname" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "viewkeeper.pipeline" -}}
{{ .Values.pipeline.name | default .Release.Name }}
{{- end }}

{{- define "viewkeeper.serviceAccount" -}}
{{ .Values.serviceAccount.existing | default (include "viewkeeper.fullname" .) }}
{{- end }}

{{- define "viewkeeper.selector" -}}
app.kubernetes.io/name: viewkeeper
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "viewkeeper.labels" -}}
{{ include "viewkeeper.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Ends with the labels, so that a template can add its own. */}}
{{- define "viewkeeper.metadata" -}}
name: {{ include "viewkeeper.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "viewkeeper.labels" . | nindent 2 }}
{{- end }}

{{/* The PromQL label matchers of this release's series. */}}
{{- define "viewkeeper.series" -}}
{namespace="{{ .Release.Namespace }}", pipeline="{{ include "viewkeeper.pipeline" . }}"}
{{- end }}

{{/* Helm reads every number as a float, and would print a million as 1e+06. */}}
{{- define "viewkeeper.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}
