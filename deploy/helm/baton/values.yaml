# Each `settings` becomes that part's YAML file, and takes the keys of docs/configuration.md.

# A Hugging Face name, a folder in `workers.volumes`, or `toy`.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Build both from deploy/, and push them where the cluster can pull them.
images:
  scheduler: baton:0.1.0  # the gateway's too
  worker: baton-worker:0.1.0
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

logFormat: json  # or text

# For every container, such as OTEL_EXPORTER_OTLP_TRACES_ENDPOINT. Each part also takes its own.
env: []

keys:
  # A Secret with the keys `worker`, `operator`, `cache`, and `tenant-NAME` for each tenant.
  # Usage is collected only if it has `usage` too. `batch` is optional, and is the --batch-secret.
  # With none, the chart makes one of random keys, and keeps them across upgrades.
  existingSecret: ""
  tenants:
    default: {mostUrgentPriority: 0}

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes. With none, links are plain.
  existingSecret: ""
  # The name in that certificate. By default, the name of the scheduler's Service.
  serverName: ""
  requireClientCert: false

# Where the gateways keep files, batches, responses and usage. With neither a Secret nor a claim they
# have no database: what needs one gets a 503, and the rest is served.
database:
  # A Secret that holds a postgresql:// URL, and the key of that URL in it.
  existingSecret: ""
  secretKey: url
  # Instead, a PersistentVolumeClaim for a SQLite file. That needs `gateway.replicas: 1`.
  existingClaim: ""

scheduler:
  # One leads and the others stand by. With 1 there is no election, and no call to the API server.
  replicas: 2
  leaseDurationSeconds: 10
  # A new pod must be in every cached DNS answer before an old one goes. CoreDNS caches for 30 s.
  minReadySeconds: 30
  # With `lending: false`, give it to the workers too, and they prepare for one phase only.
  settings: {}
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 3Gi}
  # These are taken by the gateway and the workers too.
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  volumes: []
  volumeMounts: []

gateway:
  replicas: 2
  drainSeconds: 120
  # A Secret with tls.crt and tls.key, to serve HTTPS with.
  httpsSecret: ""
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  settings: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}

# For both roles. `prefill` and `decode` may override any of it.
workers:
  # Each worker gets one of this resource. With "", it runs on the CPU.
  gpu: nvidia.com/gpu
  runtimeClassName: ""
  # A Secret whose key `token` is a Hugging Face token.
  hubTokenSecret: ""
  # The volume for downloaded models and compiled kernels, such as a persistentVolumeClaim.
  # With none, each pod downloads its own.
  cache: {}
  # How long a worker may take to download and load its model.
  loadSeconds: 1800
  # Keep it above the time of the longest answer.
  drainSeconds: 120
  # A new worker joins before an old one drains, which needs a spare GPU. With none, swap these.
  maxSurge: 1
  maxUnavailable: 0
  # Of the disruption budget: how many may be evicted at once.
  maxEvicted: 1
  # Unless it is set here, host_cache_gib is half of the memory request, less host_swap_gib.
  settings: {}
  resources:
    requests: {cpu: "2", memory: 8Gi}
  replicas: 1
  # With autoscaling, `replicas` is the least and this is the most.
  maxReplicas: 4

prefill: {}  # with `replicas: 0`, the decode workers do both

decode: {}

autoscaling:
  # `keda` asks Prometheus itself. `hpa` needs an adapter that serves baton_workers_wanted.
  with: none
  prometheusUrl: ""  # for keda
  # The labels that pick this release's series. By default, those that the ServiceMonitor gives.
  labels: {}
  # How long fewer workers must have been wanted before one is removed.
  scaleDownAfterSeconds: 600

# Each cell is a scheduler, its standby and its workers, and the gateways spread work over them.
# A cell may override `model`, `images`, `env`, `scheduler`, `workers`, `prefill`, `decode` and
# `autoscaling`, as a second values file would. With no list there is one cell, whose name is "".
cells: []
#  - name: a
#  - name: b
#    decode: {replicas: 8}
#    draining: true  # it still runs, and the gateways send it nothing new

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # Gives Prometheus the operator's key. Without it, all tenants' series are added together.
  byTenant: false
  labels: {}

networkPolicy:
  enabled: true
  # Who may call the gateway, and the scheduler over gRPC. By default, this namespace.
  clients:
    - podSelector: {}
  # Who may read the scheduler's /metrics.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
