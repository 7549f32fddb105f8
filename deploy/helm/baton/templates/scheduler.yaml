{{- include "baton.findCells" . }}
{{- range $cell := .cells }}
{{- $values := .Values.scheduler }}
{{- $elects := gt (int $values.replicas) 1 }}
{{- $scheme := empty .Values.tls.existingSecret | ternary "HTTP" "HTTPS" }}

{{- $settings := deepCopy $values.settings }}
{{- $keys := $settings.api_keys | default list }}
{{- range $tenant, $key := .Values.keys.tenants }}
{{- $file := print "/etc/baton/keys/tenant-" $tenant }}
{{- $keys = append $keys (dict "tenant" $tenant "key_file" $file "most_urgent_priority" (int $key.mostUrgentPriority)) }}
{{- end }}
{{- $_ := set $settings "api_keys" $keys }}

{{- /* The scheduler takes these on while it runs. */}}
{{- $fixed := omit $settings "api_keys" "tenants" "priorities" "max_waiting_requests" "max_waiting_tokens" "max_tenant_waiting_requests" "max_tenant_waiting_tokens" }}
{{- $part := dict "root" . "name" "scheduler" "values" $values "settings" $settings "fixed" (list $fixed) }}

{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "baton.partName" $part) }}
{{- $elected := dig "spec" "template" "spec" "automountServiceAccountToken" true $running }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  {{- if and $elects $elected }}
  minReadySeconds: {{ $values.minReadySeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # A pod with no lease, old or new, would serve beside the other and split the workers with it.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $part | nindent 6 }}
      {{- include "baton.spread" $part | nindent 6 }}
      automountServiceAccountToken: {{ $elects }}
      # Even with no election, because an upgrade cannot take the name out of a Deployment again.
      serviceAccountName: {{ include "baton.partName" $part }}
      containers:
        - name: scheduler
          image: {{ .Values.images.scheduler | quote }}
          {{- include "baton.container" $part | nindent 10 }}
          args:
            - scheduler
            - --config=/etc/baton/config/baton.yaml
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8000
            - --worker-key-file=/etc/baton/keys/worker
            - --operator-key-file=/etc/baton/keys/operator
            {{- if $elects }}
            - --lease={{ .Release.Namespace }}/{{ include "baton.partName" $part }}
            - --lease-duration-s={{ $values.leaseDurationSeconds }}
            - --in-cluster
            {{- end }}
          env:
            - name: BATON_CACHE_SECRET
              valueFrom:
                secretKeyRef: {name: {{ include "baton.keysSecret" . | quote }}, key: cache}
            - {name: BATON_USAGE_KEY, valueFrom: {{ include "baton.optionalKey" (list . "usage") }}}
            - {name: BATON_BATCH_SECRET, valueFrom: {{ include "baton.optionalKey" (list . "batch") }}}
            {{- include "baton.env" $part | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz. A standby must count for rollouts and for the disruption budget.
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 4
          # A leader whose loop is stuck still answers pings, so its peers stay until it is killed.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 4
            terminationGracePeriodSeconds: 1
          volumeMounts:
            - {name: keys, mountPath: /etc/baton/keys, readOnly: true}
            {{- include "baton.mounts" $part | nindent 12 }}
      volumes:
        - name: keys
          secret: {secretName: {{ include "baton.keysSecret" . | quote }}, defaultMode: 0440}
        {{- include "baton.volumes" $part | nindent 8 }}
---
# Its name resolves to every scheduler pod, ready or not, and only the leader listens for gRPC.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
---
{{ include "baton.companions" $part }}
{{- end }}
