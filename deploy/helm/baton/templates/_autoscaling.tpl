{{/*
baton_workers_wanted is a number of workers, so a target of 1 for each pod makes it the number of
replicas. These take a part, with the `role` that the metric gives its workers.
*/}}

{{- define "baton.autoscaler" -}}
{{- if lt (int .values.maxReplicas) (int .values.replicas) }}
{{- fail (printf "%s.maxReplicas is less than %s.replicas; raise it" .name .name) }}
{{- end }}
{{- $release := dict "namespace" .root.Release.Namespace "service" (include "baton.scheduler" .root) }}
{{- $model := get .settings "served_model_name" | default .root.Values.model }}
{{- $series := merge (dict "role" .role "model" $model) (.root.Values.autoscaling.labels | default $release) }}
{{- include (print "baton." .root.Values.autoscaling.with) (set . "series" $series) }}
{{- end }}

{{- define "baton.hpa" -}}
{{- /* The adapter adds the namespace itself, and a label's value cannot hold a name with a slash. */}}
{{- $series := omit .series "namespace" }}
{{- if not (regexMatch `^[[:alnum:]]([-._[:alnum:]]{0,61}[[:alnum:]])?$` $series.model) }}
{{- $series = omit $series "model" }}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.partName" . }}}
  minReplicas: {{ .values.replicas }}
  maxReplicas: {{ .values.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_workers_wanted
          selector:
            matchLabels: {{ toJson $series }}
        target: {type: AverageValue, averageValue: "1"}
  {{- include "baton.behavior" . | nindent 2 }}
{{- end }}

{{- define "baton.keda" -}}
{{- $matchers := list }}
{{- range $label, $value := .series }}
{{- $matchers = append $matchers (printf "%s=%q" $label $value) }}
{{- end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "baton.partName" . }}}
  minReplicaCount: {{ .values.replicas }}
  maxReplicaCount: {{ .values.maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "keda needs autoscaling.prometheusUrl" .root.Values.autoscaling.prometheusUrl | quote }}
        query: {{ printf "max(baton_workers_wanted{%s})" (join "," $matchers) | quote }}
        threshold: "1"
        # While no scheduler leads there is no series, and that is not a wish for no workers.
        ignoreNullValues: "false"
  advanced:
    horizontalPodAutoscalerConfig:
      {{- include "baton.behavior" . | nindent 6 }}
{{- end }}

{{/* One at a time, so that a draining worker's sequences have somewhere to go. */}}
{{- define "baton.behavior" -}}
behavior:
  scaleDown:
    stabilizationWindowSeconds: {{ .root.Values.autoscaling.scaleDownAfterSeconds }}
    policies:
      - {type: Pods, value: 1, periodSeconds: {{ .values.drainSeconds | max 15 | min 1800 }}}
{{- end }}
