{{- include "baton.findCells" . }}
{{- range $cell := .cells }}
{{- if .Values.serviceMonitor.enabled }}
{{- $part := dict "root" . "name" "scheduler" "labels" .Values.serviceMonitor.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.serviceMonitor.byTenant }}
      authorization:
        credentials: {name: {{ include "baton.keysSecret" . | quote }}, key: operator}
      {{- end }}
      {{- with .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.serverName" $cell | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
{{- end }}
