"""What bounds the memory of the views. docs/operating.md lists these, and a test checks that."""

# Values of a label. Any more count as "other".
MAX_MODEL_LABELS = 64
MAX_PRIORITY_LABELS = 16
MAX_TENANT_LABELS = 128
MAX_WORKER_LABELS = 512
MAX_LABEL_SETS = 1_024  # combinations of a model, a priority and a tenant

# Each of the history's two buffers.
MAX_SNAPSHOTS = 10_000
MAX_SNAPSHOT_RECORDS = 200_000

MAX_NAMED_CONVERSATIONS = 10_000
MAX_VICTIMS = 256
MAX_LISTED_SNAPSHOTS = 100
MAX_LATENCIES = 4_096
MAX_RECENT_PREEMPTIONS = 20
MAX_FAILURE_LINES_PER_S = 20
