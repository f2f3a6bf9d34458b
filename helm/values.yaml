# One release runs one pipeline. docs/kubernetes.md has examples.
#
# A value of the form `{name: "", key: ...}` refers to a key of an existing Secret in the release's namespace. It is
# ignored while `name` is empty.

pipeline:
  # The name of the Pipeline resource. Empty: the release's name.
  name: ""
  # The Pipeline's spec, with `projections` and `views`. Empty: the pods wait for you to apply the resource yourself.
  spec: {}

# What happens when a record cannot be applied. The record is never skipped automatically.
#   pause: only that topic stops, on every replica. The pods keep reporting lag, and you can exec into them.
#   crash: the process exits, and retries the record when Kubernetes restarts it.
onError: pause

# Two hooks that make Helm fail on a pipeline.spec that does not run: one checks it before an upgrade, and one waits until
# the pods have applied it. Their pods share podLabels, the node selection and the security contexts from below.
awaitSpec:
  enabled: true
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# trace, debug, info, warn or error.
logLevel: info

kafka:
  # host:port, separated by commas. Required.
  brokers: ""
  # The consumer group. Empty: the pipeline's name. Set it if pipelines with the same name share a Kafka cluster.
  groupId: ""
  # PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL. Empty: the service's default.
  securityProtocol: ""
  sasl:
    # plain, scram-sha-256, scram-sha-512 or oauthbearer.
    mechanism: ""
    username: {name: "", key: username}
    password: {name: "", key: password}
    # The token endpoint and client for oauthbearer.
    oauth:
      baseUrl: ""
      path: ""
      scope: ""
      clientId: {name: "", key: client-id}
      clientSecret: {name: "", key: client-secret}
  # `ca`, `cert` and `key` are PEM files. `ca` replaces the system's CAs. The other three values are for mutual TLS.
  tls:
    ca: {name: "", key: ca.crt}
    cert: {name: "", key: tls.crt}
    key: {name: "", key: tls.key}
    keyPassword: {name: "", key: password}
  # Other librdkafka settings, as name: value. The chart refuses a secret one, such as ssl.keystore.password.
  # In that case leave this empty, put all the settings in a Secret as name=value lines, and add this to `env`:
  #   {name: KAFKA_PROPERTIES, valueFrom: {secretKeyRef: {name: kafka-properties, key: properties}}}
  properties: {}

mongodb:
  # The connection string, with the database as its path. Set `urlSecret`, or `url` if the string has no password.
  url: ""
  urlSecret: {name: "", key: url}
  # PEM files. `certAndKey` holds the client's certificate and its key.
  tls:
    ca: {name: "", key: ca.crt}
    certAndKey: {name: "", key: tls-combined.pem}

# Needed only for Avro topics.
schemaRegistry:
  url: ""
  username: {name: "", key: username}
  password: {name: "", key: password}
  ca: {name: "", key: ca.crt}

# Any other variable from docs/configuration.md, written like a container's `env` and `envFrom`.
env: []
envFrom: []
# The chart refuses what looks like a secret in clear. Name here each variable, container or value that it mistakes for one.
notSecret: []

image:
  # No image is published: build the Dockerfile, push it to your registry and name it here.
  repository: viewkeeper
  # Empty: the chart's appVersion.
  tag: ""
  # sha256:..., used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Ignored with keda.enabled.
replicas: 1
# What several replicas do:
#   shared: they divide the partitions between them, for a pipeline that has outgrown one machine.
#   standby: one reads every partition, with the lowest latency, and the others wait to take over.
replicaMode: shared

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# How long a pod may take to finish its batches after SIGTERM. The termination grace period is 10 seconds longer.
shutdownTimeoutSeconds: 20

# The port for probes, metrics and status, on both the pods and the Service.
port: 3000

# The name of every resource except the Pipeline. Empty: the release's name.
fullnameOverride: ""

# Labels for every object and pod of the release. They are not added to selectors.
commonLabels: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
volumes: []
volumeMounts: []
# Containers to run before the service, and beside it. Write them as in a pod's spec.
initContainers: []
extraContainers: []

# Both security contexts meet the `restricted` Pod Security level. If your platform assigns user and group ids, set
# runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

serviceAccount:
  # An existing ServiceAccount to bind the Role to. Empty: the chart creates one.
  existing: ""
  annotations: {}

rbac:
  # Create the Role and the RoleBinding. If false, grant the ServiceAccount what k8s/shop/role.yaml lists.
  create: true

crd:
  # Upgrade the cluster's Pipeline CRD to this chart's version. Set it to false if you have no permission to read CRDs.
  upgrade: true

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # The NetworkPolicy peers that may connect to `port`. Add Prometheus if it runs in another namespace.
  from:
    - podSelector: {}
  # NetworkPolicy egress rules. They must allow Kafka, MongoDB and the API server. The chart adds DNS. Empty: no limit.
  egress: []

# A PodMonitor, for the Prometheus Operator. It adds the labels `namespace` and `pipeline` to every series. The alerts,
# the dashboard and the KEDA query depend on those labels.
podMonitor:
  enabled: false
  interval: 30s
  # The labels that your Prometheus uses to select PodMonitors.
  labels: {}

# A PrometheusRule, for the Prometheus Operator. docs/monitoring.md explains each alert.
alerts:
  enabled: false
  # The labels that your Prometheus uses to select rules.
  labels: {}
  # Labels on every alert, for Alertmanager's routes, such as {team: data}. A rule's `labels` and `severity` override them.
  routingLabels: {}
  # The URL of your copy of docs/runbook.md. Each alert links to its section there.
  runbookUrl: docs/runbook.md
  rules:
    lagHigh: {enabled: true, severity: warning, for: 10m, records: 100000}
    noProgress: {enabled: true, severity: critical, for: 5m}
    topicPaused: {enabled: true, severity: critical, for: 1m}
    viewStale: {enabled: true, severity: warning, for: 5m, seconds: 300}
    projectionIncomplete: {enabled: true, severity: warning, for: 5m}
    sourceSilent: {enabled: true, severity: critical, for: 1m}
    dataWarning: {enabled: true, severity: warning, for: 5m}
    documentsHeld: {enabled: true, severity: warning, for: 5m}
    swapFailed: {enabled: true, severity: warning, for: 5m}
    specRefused: {enabled: true, severity: critical, for: 2m}
    restarting: {enabled: true, severity: critical, for: 0s, restarts: 3}
    absent: {enabled: true, severity: critical, for: 5m}
    retentionRisk: {enabled: true, severity: critical, for: 15m, unreadPercent: 80}
    documentLarge: {enabled: true, severity: warning, for: 0s, mebibytes: 12}
    eventsUnsent: {enabled: true, severity: warning, for: 1m, seconds: 300}
    # The gateway's alerts. They apply only with gateway.enabled, and link to gateway.runbookUrl.
    gatewaySpoolOld: {enabled: true, severity: warning, for: 1m, seconds: 300}
    gatewaySpoolFull: {enabled: true, severity: critical, for: 1m, percent: 80}
    gatewayTopicBlocked: {enabled: true, severity: critical, for: 2m}
    gatewayAbsent: {enabled: true, severity: critical, for: 5m}

# A ConfigMap for Grafana's dashboard sidecar. The dashboard covers every pipeline, so enable it in only one release.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# A KEDA ScaledObject that adds replicas as lag grows. It ignores paused topics, where more replicas would not help.
keda:
  enabled: false
  # The Prometheus that scrapes the pods.
  prometheusUrl: ""
  # The name of a TriggerAuthentication, and its authModes, if that Prometheus requires authentication.
  authenticationRef: ""
  authModes: ""
  minReplicas: 1
  maxReplicas: 4
  lagPerReplica: 50000

# The HTTP gateway (docs/gateway.md), as a StatefulSet. It shares these values from above: image, kafka, logLevel, port,
# shutdownTimeoutSeconds, env, envFrom, the volumes, the ServiceAccount, and any pod setting not listed below.
gateway:
  enabled: false
  # The Secret that holds the tokens file. Required. A change takes effect without a restart.
  tokens: {name: "", key: tokens.yaml}
  # Each replica has its own spool, and order is kept only within a spool. So several replicas accept only
  # records with an `eventTime`, for projections with `orderBy: eventTime`.
  replicas: 1
  spool:
    # The gateway answers 503 once the records waiting for Kafka reach this size.
    maxMebibytes: 1024
    # The size of each replica's volume: at least twice maxMebibytes, and four times is safe.
    # Kubernetes does not let you change volumeSize or storageClassName in an existing StatefulSet.
    volumeSize: 5Gi
    # Empty: the cluster's default.
    storageClassName: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  affinity: {}
  topologySpreadConstraints: []
  initContainers: []
  extraContainers: []
  # With networkPolicy.enabled, the peers allowed in addition to networkPolicy.from: your senders, or your ingress.
  from: []
  # The URL of your copy of docs/gateway.md. The gateway's alerts link to their sections there.
  runbookUrl: docs/gateway.md
