{{/* Takes a quantity of memory, such as 8Gi or 500M, and gives it in GiB. */}}
{{- define "baton.gib" -}}
{{- $units := dict "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "m" 0.001 }}
{{- $unit := regexFind "[a-zA-Z]+$" (toString .) }}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1)) 1073741824 }}
{{- end }}

{{/*
Takes a worker's part, and gives the size of its host cache in GiB, or nothing if that is left to
its settings or to the worker. A worker can see its node's memory, but not its pod's request.
*/}}
{{- define "baton.hostCacheGib" -}}
{{- $resources := .values.resources | default dict }}
{{- $memory := ($resources.requests | default dict).memory | default ($resources.limits | default dict).memory }}
{{- $isOwn := or (hasKey .settings "host_cache_gib") (include "baton.envHas" (list . "BATON_HOST_CACHE_GIB")) (include "baton.envHas" (list . "BATON_HOST_SWAP_GIB")) }}
{{- if and $memory (not $isOwn) }}
{{- $gib := round (subf (divf (include "baton.gib" $memory) 2) (dig "host_swap_gib" 4 .settings)) 2 }}
{{- /* A cache of any size borrows what swaps do not use, and one of 0 is off. */}}
{{- if lt $gib 0.0 }}0{{ else }}{{ maxf $gib 0.01 }}{{ end }}
{{- end }}
{{- end }}
