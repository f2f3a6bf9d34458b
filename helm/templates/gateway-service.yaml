{{- if .Values.gateway.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "viewkeeper.gateway.metadata" . | nindent 2 }}
spec:
  # With no other replica to turn to, a sender is better served by a 503 that says why than by a refused connection.
  publishNotReadyAddresses: {{ le (int .Values.gateway.replicas) 1 }}
  selector:
    {{- include "viewkeeper.gateway.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.port }}
      targetPort: http
{{- end }}
