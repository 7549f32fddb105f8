{{- $values := .Values.gateway }}
{{- $scheme := empty $values.httpsSecret | ternary "HTTP" "HTTPS" }}
{{- include "baton.findCells" . }}
{{- $shared := pick .Values.scheduler.settings "higher_priority_first" }}
{{- $settings := mergeOverwrite $shared $values.settings }}
{{- /* A gateway takes on a new list of cells while it runs. */}}
{{- $part := dict "root" . "name" "gateway" "values" $values "settings" $settings "fixed" (deepCopy $settings) }}
{{- if .Values.cells }}
{{- $addresses := list }}
{{- range .cells }}
{{- if not .draining }}
{{- $addresses = append $addresses (print (include "baton.scheduler" .) ":50051") }}
{{- end }}
{{- end }}
{{- if not $addresses }}
{{- fail "every cell is draining, so the gateways would have none; add one first" }}
{{- end }}
{{- $_ := set $settings "cell" $addresses }}
{{- end }}
{{- $database := .Values.database | default dict }}
{{- if and $database.existingClaim $database.existingSecret }}
{{- fail "database.existingSecret and database.existingClaim are both set; keep one" }}
{{- else if and $database.existingClaim (gt (int $values.replicas) 1) }}
{{- fail "several gateways cannot share a SQLite file; set gateway.replicas to 1, or database.existingSecret for PostgreSQL" }}
{{- end }}
{{- range $name := list "database" "BATON_DATABASE" }}
{{- if or (hasKey $settings $name) (include "baton.envHas" (list $part $name)) }}
{{- fail (printf "the chart sets %s itself; put the URL in a Secret, and name that in database.existingSecret" $name) }}
{{- end }}
{{- end -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  {{- if $database.existingClaim }}
  # An old pod and a new one, perhaps on two nodes, must not have the file open together.
  strategy: {type: Recreate}
  {{- else }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
      containers:
        # It holds no key but the one for usage. It passes each caller's on to the scheduler.
        - name: gateway
          image: {{ .Values.images.scheduler | quote }}
          {{- include "baton.container" $part | nindent 10 }}
          args:
            - gateway
            - --config=/etc/baton/config/baton.yaml
            - --host=0.0.0.0
            - --http-port=8080
            - --drain-timeout-s={{ int $values.drainSeconds }}
            {{- if $values.httpsSecret }}
            - --https-cert=/etc/baton/https/tls.crt
            - --https-key=/etc/baton/https/tls.key
            {{- end }}
          env:
            - {name: BATON_USAGE_KEY, valueFrom: {{ include "baton.optionalKey" (list . "usage") }}}
            - name: BATON_DATABASE
              {{- if $database.existingSecret }}
              valueFrom:
                secretKeyRef: {name: {{ quote $database.existingSecret }}, key: {{ $database.secretKey | default "url" | quote }}}
              {{- else if $database.existingClaim }}
              value: sqlite:////var/lib/baton/baton.db
              {{- else }}
              value: none
              {{- end }}
            {{- include "baton.env" $part | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          # It stays in its Service through a change of leader, and requests wait in it.
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: {{ add (div .Values.scheduler.leaseDurationSeconds 5) 6 }}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 5
          lifecycle:
            # New requests arrive until every node has heard that this pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            {{- if $values.httpsSecret }}
            - {name: https, mountPath: /etc/baton/https, readOnly: true}
            {{- end }}
            {{- if $database.existingClaim }}
            - {name: database, mountPath: /var/lib/baton}
            {{- end }}
            {{- include "baton.mounts" $part | nindent 12 }}
      volumes:
        {{- with $values.httpsSecret }}
        - {name: https, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with $database.existingClaim }}
        - {name: database, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- include "baton.volumes" $part | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
  {{- with $values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ $values.service.port }}, targetPort: http}
---
{{ include "baton.companions" $part }}
