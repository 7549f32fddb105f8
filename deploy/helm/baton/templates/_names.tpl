{{/* These take the chart's context. */}}

{{- define "baton.name" -}}
{{- $name := contains "baton" .Release.Name | ternary .Release.Name (print .Release.Name "-baton") -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "baton.keysSecret" -}}
{{- .Values.keys.existingSecret | default (print (include "baton.name" .) "-keys") -}}
{{- end }}

{{- define "baton.serverName" -}}
{{- .Values.tls.serverName | default (print (include "baton.name" .) "-scheduler") -}}
{{- end }}

{{- define "baton.release" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a list of the context and a key that a user's own Secret may lack. */}}
{{- define "baton.optionalKey" -}}
{{- dict "secretKeyRef" (dict "name" (include "baton.keysSecret" (first .)) "key" (last .) "optional" true) | toJson -}}
{{- end }}

{{/* Takes a cell. */}}
{{- define "baton.scheduler" -}}
{{ include "baton.partName" (dict "root" . "name" "scheduler") }}
{{- end }}

{{/* These take a part: its cell or the chart's context as `root`, its `name`, and its `values`. */}}

{{- define "baton.partName" -}}
{{ include "baton.name" .root }}-{{ .root.prefix }}{{ .name }}
{{- end }}

{{/* The cell is in the component, or the selectors of a cell with no name would match all cells. */}}
{{- define "baton.selector" -}}
{{ include "baton.release" .root }}
app.kubernetes.io/component: {{ .root.prefix }}{{ .name }}
{{- with .root.cell }}
baton.dev/cell: {{ quote . }}
{{- end }}
{{- end }}

{{- define "baton.metadata" -}}
name: {{ include "baton.partName" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
