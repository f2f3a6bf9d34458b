{{- /*
Helm installs crds/ before it renders anything, which lets a first install hold a Pipeline, and no release owns what
is there, which lets releases share the CRD and outlive each other. But `helm upgrade` ignores crds/, and an old CRD
drops new fields. So when the cluster's CRD differs and is not from a later release, this hook applies the chart's.

A hook can change an existing object only by server-side apply (Helm 4), and only fields that no one else manages.
Otherwise the upgrade stops before it has changed anything.
*/}}
{{- if .Values.crd.upgrade }}
{{- $ours := .Files.Get "crds/pipelines.yaml" | fromYaml }}
{{- $theirs := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $ours.metadata.name }}
{{- if $theirs }}
{{- $version := dig "metadata" "annotations" "viewkeeper.dev/version" "0.0.0" $theirs }}
{{- $later := gt ((semver $version).Compare (semver .Chart.AppVersion)) 0 }}
{{- if and (not $later) (ne (toJson $theirs.spec.versions) (toJson $ours.spec.versions)) }}
{{- $possible := ge (semver .Capabilities.HelmVersion.Version).Major 4 }}
{{- range $theirs.metadata.managedFields }}
{{- if and (hasKey (dig "fieldsV1" "f:spec" dict .) "f:versions") (ne (print .manager "/" .operation) "helm/Apply") }}
{{- $possible = false }}
{{- end }}
{{- end }}
{{- if not $possible }}
{{- fail "the cluster's Pipeline CRD is older than this chart's, and this is Helm 3 or another tool manages the CRD. Upgrade it, then try again:\n\n  helm show crds CHART | kubectl apply --server-side --force-conflicts --field-manager=helm -f -\n" }}
{{- end }}
{{- $_ := set $ours.metadata.annotations "helm.sh/hook" "pre-install,pre-upgrade" }}
{{- /* Helm never deletes a CRD that is a hook, whatever the hook's delete policy. */}}
{{ toYaml $ours }}
{{- end }}
{{- end }}
{{- end }}
