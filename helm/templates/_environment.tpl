{{/* Certificates and keys in use, as variable: Secret reference. Each is mounted as a file named after its variable. */}}
{{- define "viewkeeper.certificates" -}}
{{- $used := dict }}
{{- range $variable, $secret := dict
  "CA_CERT_PATH" .Values.kafka.tls.ca
  "KAFKA_CLIENT_CERT_PATH" .Values.kafka.tls.cert
  "KAFKA_CLIENT_KEY_PATH" .Values.kafka.tls.key
  "MONGODB_CA_CERT_PATH" .Values.mongodb.tls.ca
  "MONGODB_CLIENT_CERT_PATH" .Values.mongodb.tls.certAndKey
  "SCHEMA_REGISTRY_CA_FILE" .Values.schemaRegistry.ca
}}
{{- if $secret.name }}{{ $_ := set $used $variable $secret }}{{ end }}
{{- end }}
{{- toJson $used }}
{{- end }}

{{- define "viewkeeper.certificateFile" -}}
{{ . | trimSuffix "_PATH" | trimSuffix "_FILE" | lower | replace "_" "-" }}.pem
{{- end }}

{{/* The container's `env`, less the user's own. */}}
{{- define "viewkeeper.environment" -}}
{{- $kafka := .Values.kafka }}
{{- $properties := list }}
{{- range $name, $value := $kafka.properties }}
{{- $properties = append $properties (printf "%s=%s" $name (include "viewkeeper.text" $value)) }}
{{- end }}
{{- range $variable, $value := dict
  "HTTP_PORT" (.Values.port | int | toString)
  "KAFKA_BROKERS" $kafka.brokers
  "KAFKA_GROUP_ID" $kafka.groupId
  "KAFKA_PROPERTIES" (join "\n" $properties)
  "KAFKA_SASL_MECHANISM" $kafka.sasl.mechanism
  "KAFKA_SASL_OAUTH_BASE_URL" $kafka.sasl.oauth.baseUrl
  "KAFKA_SASL_OAUTH_PATH" $kafka.sasl.oauth.path
  "KAFKA_SASL_OAUTH_SCOPE" $kafka.sasl.oauth.scope
  "KAFKA_SECURITY_PROTOCOL" $kafka.securityProtocol
  "LOG_LEVEL" .Values.logLevel
  "MONGODB_URL" .Values.mongodb.url
  "PAUSE_TOPIC_CONSUMPTION_ON_ERROR" (eq .Values.onError "pause" | toString)
  "REPLICA_MODE" .Values.replicaMode
  "SCHEMA_REGISTRY_URL" .Values.schemaRegistry.url
  "SHUTDOWN_TIMEOUT_MS" (mul .Values.shutdownTimeoutSeconds 1000 | toString)
}}
{{- if $value }}
- name: {{ $variable }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}
{{- range $variable, $secret := dict
  "KAFKA_CLIENT_KEY_PASSWORD" $kafka.tls.keyPassword
  "KAFKA_SASL_OAUTH_CLIENT_ID" $kafka.sasl.oauth.clientId
  "KAFKA_SASL_OAUTH_CLIENT_SECRET" $kafka.sasl.oauth.clientSecret
  "KAFKA_SASL_PASSWORD" $kafka.sasl.password
  "KAFKA_SASL_USERNAME" $kafka.sasl.username
  "MONGODB_URL" .Values.mongodb.urlSecret
  "SCHEMA_REGISTRY_PASSWORD" .Values.schemaRegistry.password
  "SCHEMA_REGISTRY_USERNAME" .Values.schemaRegistry.username
}}
{{- if $secret.name }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.name | quote }}
      key: {{ $secret.key | quote }}
{{- end }}
{{- end }}
{{- range $variable, $_ := include "viewkeeper.certificates" . | fromJson }}
- name: {{ $variable }}
  value: /etc/viewkeeper/tls/{{ include "viewkeeper.certificateFile" $variable }}
{{- end }}
{{- end }}
