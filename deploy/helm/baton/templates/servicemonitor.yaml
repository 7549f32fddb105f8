{{- if .Values.serviceMonitor.enabled }}
{{- $part := dict "root" . "name" "scheduler" "labels" .Values.serviceMonitor.labels -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  # So the job is `baton`, as in the alerts.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.serverName" $ | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}
