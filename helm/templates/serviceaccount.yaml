{{- if not .Values.serviceAccount.existing }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "viewkeeper.metadata" . | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
