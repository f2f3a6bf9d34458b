{{- if .Values.gateway.enabled }}
{{- include "viewkeeper.gateway.checkValues" . }}
{{- $gateway := .Values.gateway }}
{{- $spec := .Values.pipeline.spec }}
{{- $certificates := pick (include "viewkeeper.certificates" . | fromJson) "CA_CERT_PATH" "KAFKA_CLIENT_CERT_PATH" "KAFKA_CLIENT_KEY_PATH" }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- /* The gateway reads its pipeline once, and only the projections. */}}
{{- if $spec }}{{ $_ := set $annotations "checksum/projections" (toJson $spec.projections | sha256sum) }}{{ end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "viewkeeper.gateway.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "viewkeeper.gateway.name" . | quote }}
  replicas: {{ $gateway.replicas }}
  # A pod whose spool is full is not ready, and must not keep the others from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "viewkeeper.gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "viewkeeper.gateway.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "viewkeeper.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ empty $spec }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: gateway
          {{- with .Values.image }}
          image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          {{- if $spec }}
          args: [gateway, --file, /etc/viewkeeper/pipeline/pipeline.yaml]
          {{- else }}
          args: [gateway, --pipeline, {{ include "viewkeeper.pipeline" . | quote }}]
          {{- end }}
          env:
            {{- include "viewkeeper.gateway.environment" . | nindent 12 }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
          # The port opens once the whole spool has been checked.
          startupProbe:
            httpGet: {path: /-/healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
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
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml $gateway.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: spool, mountPath: /var/lib/viewkeeper}
            - {name: tokens, mountPath: /etc/viewkeeper/tokens, readOnly: true}
            {{- if $spec }}
            - {name: pipeline, mountPath: /etc/viewkeeper/pipeline, readOnly: true}
            {{- end }}
            {{- if $certificates }}
            - {name: tls, mountPath: /etc/viewkeeper/tls, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tokens
          secret:
            secretName: {{ $gateway.tokens.name | quote }}
            items:
              - {key: {{ $gateway.tokens.key | quote }}, path: tokens.yaml}
        {{- if $spec }}
        - name: pipeline
          configMap:
            name: {{ include "viewkeeper.gateway.name" . | quote }}
        {{- end }}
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
      {{- range $field, $value := merge (pick $gateway "affinity" "topologySpreadConstraints") (pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName") }}
      {{- with $value }}
      {{- toYaml (dict $field .) | nindent 6 }}
      {{- end }}
      {{- end }}
  # Kubernetes keeps these volumes when the StatefulSet shrinks or goes, and with them any records that are waiting.
  volumeClaimTemplates:
    - metadata:
        name: spool
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $gateway.spool.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ $gateway.spool.volumeSize }}
{{- end }}
