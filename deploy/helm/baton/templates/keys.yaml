{{- if not .Values.keys.existingSecret }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "baton.keysSecret" .)).data | default dict }}
{{- $names := list "worker" "operator" "cache" "usage" "batch" }}
{{- range $tenant, $_ := .Values.keys.tenants }}
{{- $names = append $names (print "tenant-" $tenant) }}
{{- end -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (dict "root" . "name" "keys") | nindent 2 }}
data:
  {{- range $names }}
  {{ . }}: {{ get $old . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
