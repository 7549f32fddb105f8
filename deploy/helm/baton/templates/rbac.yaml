{{- include "baton.findCells" . }}
{{- range $cell := .cells }}
{{- $part := dict "root" . "name" "scheduler" }}
{{- $name := include "baton.partName" $part }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
{{- if gt (int .Values.scheduler.replicas) 1 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
  # Kubernetes cannot limit this verb to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
