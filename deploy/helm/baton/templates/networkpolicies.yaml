{{- if .Values.networkPolicy.enabled }}
{{- $release := include "baton.release" . | fromYaml }}
{{- $own := dict "podSelector" (dict "matchLabels" $release) }}
{{- $clients := .Values.networkPolicy.clients }}

{{- /* For each part, who may call each of its ports. */}}
{{- $parts := list (dict "root" . "name" "gateway" "callers" (dict "http" $clients)) }}
{{- include "baton.findCells" . }}
{{- range .cells }}
{{- $roles := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list (print .prefix "prefill") (print .prefix "decode")) }}
{{- $workers := list (dict "podSelector" (dict "matchLabels" $release "matchExpressions" (list $roles))) }}
{{- $parts = concat $parts (list
  (dict "root" . "name" "scheduler" "callers" (dict "grpc" (prepend $clients $own) "http" .Values.networkPolicy.monitoring))
  (dict "root" . "name" "prefill" "callers" (dict "kv" $workers))
  (dict "root" . "name" "decode" "callers" (dict "kv" $workers))
) }}
{{- end }}
{{- range $part := $parts }}
{{- $rules := list }}
{{- range $port, $from := .callers }}
{{- /* A rule with nobody in it would let everybody in. */}}
{{- if $from }}
{{- $rules = append $rules (dict "ports" (list (dict "port" $port)) "from" $from) }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- toYaml $rules | nindent 4 }}
{{- end }}
{{- end }}
