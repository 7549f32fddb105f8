{{/* What the pods of all parts share. Each takes a part, with the `settings` for its file. */}}

{{- define "baton.podMetadata" -}}
labels:
  {{- include "baton.selector" . | nindent 2 }}
annotations:
  # So that a change which needs a restart gets one.
  checksum/settings: {{ hasKey . "fixed" | ternary .fixed .settings | toJson | sha256sum }}
  {{- with .values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.podSpec" -}}
# Their variables would begin with BATON_, like settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $.values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.spread" -}}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels:
        {{- include "baton.selector" . | nindent 8 }}
{{- end }}

{{- define "baton.container" -}}
imagePullPolicy: {{ .root.Values.images.pullPolicy }}
resources:
  {{- toYaml (.values.resources | default dict) | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Variables and not flags, so that a command run with `kubectl exec` gets them too. */}}
{{- define "baton.env" -}}
{{- if .settings.cell -}}
- {name: BATON_CONFIG, value: /etc/baton/config/baton.yaml}
{{- else -}}
- {name: BATON_SCHEDULER, value: "{{ include "baton.scheduler" .root }}:50051"}
{{- end }}
- {name: BATON_LOG_FORMAT, value: {{ .root.Values.logFormat }}}
{{- if .root.Values.tls.existingSecret }}
- {name: BATON_TLS_CA, value: /etc/baton/tls/ca.crt}
- {name: BATON_TLS_CERT, value: /etc/baton/tls/tls.crt}
- {name: BATON_TLS_KEY, value: /etc/baton/tls/tls.key}
- {name: BATON_TLS_SERVER_NAME, value: {{ include "baton.serverName" .root | quote }}}
{{- if .root.Values.tls.requireClientCert }}
- {name: BATON_TLS_REQUIRE_CLIENT_CERT, value: "true"}
{{- end }}
{{- else if .root.Values.tls.requireClientCert }}
{{- fail "tls.requireClientCert needs tls.existingSecret" }}
{{- end }}
{{- with concat .root.Values.env (.values.env | default list) }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes a list of a part and a name. Not empty if the user's own variables have that name. */}}
{{- define "baton.envHas" -}}
{{- $part := first . }}
{{- range concat $part.root.Values.env ($part.values.env | default list) }}
{{- if eq .name (last $) }}true{{ end }}
{{- end }}
{{- end }}

{{/* Whole folders, because a file that is mounted by subPath never changes. */}}
{{- define "baton.mounts" -}}
- {name: config, mountPath: /etc/baton/config, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- if .root.Values.tls.existingSecret }}
- {name: tls, mountPath: /etc/baton/tls, readOnly: true}
{{- end }}
{{- with .values.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "baton.volumes" -}}
- {name: config, configMap: {name: {{ include "baton.partName" . }}}}
- {name: tmp, emptyDir: {}}
{{- with .root.Values.tls.existingSecret }}
- {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
{{- end }}
{{- with .values.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/*
Takes `settings`, and respells its keys with underscores. A part refuses a file that has a key
twice, and merging would not see that two spellings are one key.
*/}}
{{- define "baton.respell" -}}
{{- range $key := keys . }}
{{- if contains "-" $key }}
{{- $_ := set $ (replace "-" "_" $key) (get $ $key) }}
{{- $_ = unset $ $key }}
{{- end }}
{{- end }}
{{- end }}

{{/* The objects that go with every Deployment. */}}
{{- define "baton.companions" -}}
{{- range $key, $_ := .values.settings }}
{{- if regexMatch `^(host|port|http_port|scheduler|cell|name|model|kv_(host|port|advertise)|drain_timeout_s|lease.*|in_cluster|kubeconfig|tls.*|https_.*|(worker|operator|usage)_key.*|(cache|batch)_secret|log_format)$` $key }}
{{- fail (printf "the chart sets %s itself; take it out of the settings of %s, and see values.yaml" $key $.name) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
data:
  baton.yaml: |
    {{- toYaml .settings | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ hasKey .values "maxEvicted" | ternary .values.maxEvicted 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" . | nindent 6 }}
{{- end }}
