{{- include "viewkeeper.checkValues" . }}
{{- $certificates := include "viewkeeper.certificates" . | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "viewkeeper.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "viewkeeper.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "viewkeeper.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "viewkeeper.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      # A Service named `http` would otherwise set HTTP_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: viewkeeper
          {{- with .Values.image }}
          image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args: [run, --pipeline, {{ include "viewkeeper.pipeline" . | quote }}]
          env:
            {{- include "viewkeeper.environment" . | trim | nindent 12 }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
          # Liveness does not depend on Kafka, MongoDB or the API server: an outage restarts nothing.
          startupProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # The service writes its last error there, for `kubectl describe pod`. The log may name a row.
          terminationMessagePolicy: File
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          {{- if or $certificates .Values.volumeMounts }}
          volumeMounts:
            {{- if $certificates }}
            - name: tls
              mountPath: /etc/viewkeeper/tls
              readOnly: true
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
      {{- if or $certificates .Values.volumes }}
      volumes:
        {{- if $certificates }}
        - name: tls
          projected:
            sources:
              {{- range $variable, $secret := $certificates }}
              - secret:
                  name: {{ $secret.name | quote }}
                  items:
                    - key: {{ $secret.key | quote }}
                      path: {{ include "viewkeeper.certificateFile" $variable }}
              {{- end }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{- toYaml (dict $field .) | nindent 6 }}
      {{- end }}
      {{- end }}
