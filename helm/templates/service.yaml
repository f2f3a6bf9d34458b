apiVersion: v1
kind: Service
metadata:
  {{- include "viewkeeper.metadata" . | nindent 2 }}
spec:
  # The status is wanted most when the pods are not ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "viewkeeper.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.port }}
      targetPort: http
