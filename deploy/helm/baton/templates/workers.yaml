{{- include "baton.findCells" . }}
{{- range $cell := .cells }}
{{- $mixed := eq (int (dig "replicas" .Values.workers.replicas .Values.prefill)) 0 }}
{{- range $name := $mixed | ternary (list "decode") (list "prefill" "decode") }}
{{- $values := mergeOverwrite (deepCopy $cell.Values.workers) (deepCopy (get $cell.Values $name)) }}
{{- with $values.gpu }}
{{- $_ := mergeOverwrite $values (dict "resources" (dict "limits" (dict . 1))) }}
{{- $toleration := dict "key" . "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ = set $values "tolerations" (append ($values.tolerations | default list) $toleration) }}
{{- end }}
{{- /* Pods cannot map each other's memory. */}}
{{- $defaults := dict "device" (empty $values.gpu | ternary "cpu" "cuda") "kv_transport" "grpc" }}
{{- $part := dict "root" $cell "name" $name "values" $values "settings" (mergeOverwrite $defaults $values.settings) }}
{{- $probe := dict "command" (list "python" "/opt/baton/worker_probe.py" "50052") | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- if eq $cell.Values.autoscaling.with "none" }}
  replicas: {{ $values.replicas }}
  {{- else }}
  {{- /* An upgrade that left the field out would reset it to 1, so it repeats the present number. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace (include "baton.partName" $part) }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  # A worker that the scheduler refuses exits just after it has loaded.
  minReadySeconds: 10
  progressDeadlineSeconds: {{ add $values.loadSeconds 600 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $values.maxSurge }}
      maxUnavailable: {{ $values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $part | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 }}
      containers:
        - name: {{ $name }}
          image: {{ $cell.Values.images.worker | quote }}
          {{- include "baton.container" $part | nindent 10 }}
          args:
            - {{ $name }}
            - --config=/etc/baton/config/baton.yaml
            - {{ print "--model=" $cell.Values.model | quote }}
            - --name=$(POD_NAME)
            - --kv-host=0.0.0.0
            - --kv-port=50052
            - --kv-advertise=$(POD_IP)
            - --worker-key-file=/etc/baton/keys/worker
            - --drain-timeout-s={{ int $values.drainSeconds }}
            {{- if $mixed }}
            - --mixed
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with include "baton.hostCacheGib" $part }}
            - {name: BATON_HOST_CACHE_GIB, value: {{ quote . }}}
            {{- end }}
            {{- with $values.hubTokenSecret }}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
            {{- end }}
            {{- include "baton.env" $part | nindent 12 }}
          ports:
            - {name: kv, containerPort: 50052}
          # A worker has no Service, and is ready once this has passed.
          startupProbe:
            exec: {{ $probe }}
            periodSeconds: 10
            timeoutSeconds: 8
            failureThreshold: {{ div $values.loadSeconds 10 }}
          livenessProbe:
            exec: {{ $probe }}
            periodSeconds: 20
            timeoutSeconds: 8
            terminationGracePeriodSeconds: 5
          volumeMounts:
            - {name: keys, mountPath: /etc/baton/keys, readOnly: true}
            - {name: cache, mountPath: /home/baton}
            {{- include "baton.mounts" $part | nindent 12 }}
      volumes:
        - name: keys
          secret:
            secretName: {{ include "baton.keysSecret" $ | quote }}
            defaultMode: 0440
            items: [{key: worker, path: worker}]
        - name: cache
          {{- $values.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- include "baton.volumes" $part | nindent 8 }}
---
{{ include "baton.companions" $part }}
{{- if ne $cell.Values.autoscaling.with "none" }}
---
{{ include "baton.autoscaler" (set $part "role" ($mixed | ternary "mixed" $name)) }}
{{- end }}
{{- end }}
{{- end }}
