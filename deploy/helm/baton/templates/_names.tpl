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

{{/* These take a part: the chart's context as `root`, the part's `name`, and its `values`. */}}

{{- define "baton.partName" -}}
{{ include "baton.name" .root }}-{{ .name }}
{{- end }}

{{- define "baton.selector" -}}
{{ include "baton.release" .root }}
app.kubernetes.io/component: {{ .name }}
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
