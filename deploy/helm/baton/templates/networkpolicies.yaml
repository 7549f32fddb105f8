{{- if .Values.networkPolicy.enabled }}
{{- $release := include "baton.release" . | fromYaml }}
{{- $own := dict "podSelector" (dict "matchLabels" $release) }}
{{- $roles := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "prefill" "decode") }}
{{- $workers := list (dict "podSelector" (dict "matchLabels" $release "matchExpressions" (list $roles))) }}
{{- $clients := .Values.networkPolicy.clients }}

{{- /* For each part, who may call each of its ports. */}}
{{- $callers := dict
  "scheduler" (dict "grpc" (prepend $clients $own) "http" .Values.networkPolicy.monitoring)
  "gateway" (dict "http" $clients)
  "prefill" (dict "kv" $workers)
  "decode" (dict "kv" $workers)
}}
{{- range $name, $ports := $callers }}
{{- $part := dict "root" $ "name" $name }}
{{- $rules := list }}
{{- range $port, $from := $ports }}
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
