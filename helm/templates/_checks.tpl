{{/* What values.schema.json cannot say, or cannot say clearly. */}}
{{- define "viewkeeper.checkValues" -}}
{{- $own := dict }}
{{- range .Values.env }}{{ $_ := set $own (trimSuffix "_FILE" .name) true }}{{ end }}
{{- $mongodb := .Values.mongodb }}
{{- if not (or .Values.kafka.brokers $own.KAFKA_BROKERS .Values.envFrom) }}
{{- fail "set kafka.brokers" }}
{{- end }}
{{- if not (or $mongodb.url $mongodb.urlSecret.name $own.MONGODB_URL .Values.envFrom) }}
{{- fail "set mongodb.urlSecret.name, or mongodb.url if the URL holds no password" }}
{{- end }}
{{- if and $mongodb.url $mongodb.urlSecret.name }}
{{- fail "set mongodb.url or mongodb.urlSecret.name, not both" }}
{{- end }}
{{- if regexMatch "^[^/]*//[^/@]*:[^/]*@" $mongodb.url }}
{{- fail "mongodb.url holds a password, which would show in the Deployment: put the URL in a Secret and set mongodb.urlSecret.name" }}
{{- end }}
{{- if ne (empty .Values.kafka.tls.cert.name) (empty .Values.kafka.tls.key.name) }}
{{- fail "mutual TLS needs both kafka.tls.cert.name and kafka.tls.key.name" }}
{{- end }}
{{- range include "viewkeeper.environment" . | fromYamlArray }}
{{- if hasKey $own (trimSuffix "_FILE" .name) }}
{{- fail (printf "env sets %s, which the chart sets too: use the chart's value for it" .name) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Fails on a field that `schema` lacks. Helm 3 would let the API server drop it with only a warning.
Takes a dict of `value`, `schema` and `path`.
*/}}
{{- define "viewkeeper.checkFields" -}}
{{- $schema := .schema }}
{{- $path := .path }}
{{- if and (kindIs "map" .value) $schema.properties }}
{{- range $field, $value := .value }}
{{- if not (hasKey $schema.properties $field) }}
{{- fail (printf "%s has no field %q; it has: %s" $path $field (keys $schema.properties | sortAlpha | join ", ")) }}
{{- end }}
{{- include "viewkeeper.checkFields" (dict "value" $value "schema" (get $schema.properties $field) "path" (printf "%s.%s" $path $field)) }}
{{- end }}
{{- else if and (kindIs "slice" .value) $schema.items }}
{{- range $index, $value := .value }}
{{- include "viewkeeper.checkFields" (dict "value" $value "schema" $schema.items "path" (printf "%s[%d]" $path $index)) }}
{{- end }}
{{- end }}
{{- end }}
