{{/*
Takes the chart's context, and sets its `cells`. Each is a context too: its `Values` have the cell's
overrides, `cell` is its name, and `prefix` goes before the names of its parts.
*/}}
{{- define "baton.findCells" -}}
{{- include "baton.respellAll" .Values }}
{{- $cells := list }}
{{- $names := dict }}
{{- $order := dig "settings" "higher_priority_first" false .Values.scheduler }}
{{- range .Values.cells | default (list (dict "name" "")) }}
{{- include "baton.respellAll" . }}
{{- $values := mergeOverwrite (deepCopy (omit $.Values "cells")) (deepCopy (omit . "name" "draining")) }}
{{- $prefix := empty .name | ternary "" (print .name "-") }}
{{- $cell := dict "Values" $values "Release" $.Release "Chart" $.Chart "cell" .name "prefix" $prefix "draining" .draining }}
{{- if hasKey $names .name }}
{{- fail (printf "two cells are named %q; rename one" .name) }}
{{- end }}
{{- $_ := set $names .name true }}
{{- if gt (len (include "baton.scheduler" $cell)) 63 }}
{{- fail (printf "%s is over 63 characters; shorten the name of the cell or of the release" (include "baton.scheduler" $cell)) }}
{{- end }}
{{- if ne (toString (dig "settings" "higher_priority_first" false $values.scheduler)) (toString $order) }}
{{- fail (printf "all cells must read priorities the same way; take higher_priority_first out of cell %q" .name) }}
{{- end }}
{{- $cells = append $cells $cell }}
{{- end }}
{{- $_ := set . "cells" $cells }}
{{- end }}

{{/* Takes the chart's values, or a cell's. */}}
{{- define "baton.respellAll" -}}
{{- range list "scheduler" "gateway" "workers" "prefill" "decode" }}
{{- include "baton.respell" (dig "settings" dict (get $ . | default dict) | default dict) }}
{{- end }}
{{- end }}
