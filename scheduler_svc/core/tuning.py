"""The constants that shape the core's decisions and are not settings, each with its reason.

docs/benchmarks.md says what each heuristic buys.
"""

# Planning

# Plain decode steps free no room, but they do change slack and forecasts. While requests wait,
# such steps lead to a new look at the queue this often.
LOOK_AGAIN_S = 0.02
# A pass over the queue looks behind this many requests that fit only some of the workers.
LOOK_AHEAD_REQUESTS = 16
# Room that waits on a transfer may be long in coming. After this, other workers are tried again.
RESERVATION_PATIENCE_S = 0.5
# Each worker has queues of its own. A pass takes those of the workers that changed, and this many
# of the others in turn.
OTHER_QUEUES_A_PASS = 4
# After this many requests a plan goes out, and the next goes on, so that tokens flow meanwhile.
OFFERS_A_PLAN = 48
# A policy may reorder this many requests at the front, from this many flows. The more it is shown,
# the longer until it is asked again, so a decision costs the same however long the queue is.
REVIEW_REQUESTS = 1024
REVIEW_FLOWS = 8
REVIEW_EVERY_S = 0.01
REVIEW_S_A_REQUEST = 0.0004
# It judges a larger group of workers by a sample of this many.
OUTLOOK_WORKERS = 4
# After a restart workers join one by one. A request that is too large for the first waits this long
# for a larger one.
JOIN_GRACE_S = 3.0
# A full queue looks at this many unschedulable requests for one to shed, so a refusal stays cheap.
SHED_SEARCH_REQUESTS = 64
# An estimate of the load counts the requests of this many flows at the front.
COUNTED_FLOWS = 256

# The overdue lane

# With a smaller share a debt would never be paid off.
LEAST_OVERDUE_SHARE = 0.01
# What the lane did not use is kept for this long. More would come as a burst ahead of urgent work.
OVERDUE_SAVINGS_S = 0.5
# Settling the share walks over the members. Past this many, each adds this pause.
PROMPTLY_SETTLED_MEMBERS = 32
SETTLE_S_A_MEMBER = 0.00005

# The deadline policy

# Serving by deadline runs everything close to it, where a small error in the outlook would make
# many late at once. So only this share of a request's spare time is counted on.
SPARE_TIME_TRUSTED = 0.85
# A long prompt lets shorter ones pass until only this share of its target is spare.
KEPT_SHARE_OF_TARGET = 0.2

# Placement

# An answer with no `max_tokens` may go to a smaller worker than the largest, if it gets this many.
OPEN_ANSWER_TOKENS = 4096
# Decode is behind once a step takes this share of a request's target. With no target, it is behind
# once a step takes this many times what the request's would take alone.
BUSY_SHARE_OF_TARGET = 0.72
BUSY_TIMES_ALONE = 2.0
# Short steps are less efficient. So requests with looser targets are sent on sooner, which gathers
# the tight ones on a few workers and lets the others take long steps.
BUSY_SHARE_OF_OTHERS_TARGET = 0.65
# Past this share of its slots or blocks, a worker takes nothing that would stay longer than needed.
NEARLY_FULL = 0.85
# Predictions err, so a first token counts as late past this share of the time left.
LATE_SHARE_OF_TIME = 0.85
# The index of prefixes has one block in this many, so it may overlook a prefix about that long.
BLOCKS_A_SAMPLE = 17
# Of the workers that have a prefix, the latest are looked at. When more have it, so do the idle.
PREFIX_HOLDERS = 16
# A shorter copy is not worth a call of its own.
LEAST_PREFETCH_MS = 1.0
# A server has one batch of prompts to work on and one ready. More would be a queue out of reach.
SERVER_BACKLOG_BATCHES = 2
# Room is kept from pinned work for this long after a more urgent request has come or gone.
URGENT_MEMORY_S = 120.0

# The cache's tiers

# Fewer blocks are not worth a copy's messages.
LEAST_LOAD_BLOCKS = 4
# A copy leaves the device to others, so it wins unless computing is quicker by more than this.
COPY_PREFERENCE_MS = 2.0
# A load is given up after `SLOW_TRANSFER` times its prediction, plus the time of computing its
# blocks or this long.
LEAST_COPY_PATIENCE_S = 2.0
# Each stale hint leads to one more source, up to this many loads.
LOADS_AN_ATTEMPT = 4
# In a larger fleet only this many workers are asked for a prefix, or for room in host memory.
WORKERS_ASKED = 4
# A prefix is saved once this many of the longest sequences would evict it.
SAVE_AHEAD_SEQUENCES = 2
# With a full host cache it is saved when its blocks are wanted, less this share of the device for
# answers to grow into. Beside more urgent traffic, this share of the host may repeat the device.
GROWTH_LEAD_SHARE = 0.01
DUPLICATE_SHARE = 0.25
# A copy this short may have been mostly the making of its connection, so it counts as an outlier.
CONNECTING_MS = 1000.0
# Other requests wait for a copy for this many times its prediction, and at least this long.
LATE_COPY = 3.0
LEAST_LATE_COPY_MS = 250.0
# After a copy between workers has failed, the other worker is left out for this long.
PEER_BACKOFF_S = 30.0
# Evicting a session that is wanted in this long is taken to cost all the time of computing it.
EVICTION_HORIZON_S = 30.0
# A session first loses what takes this share of its target to compute. A late first token is taken
# to cost this many times its target.
TRIM_SHARE_OF_TARGET = 0.3
LATE_COST_IN_TARGETS = 4.0
# Making room looks at one cut for each block wanted, and this many more that may free nothing.
SPARE_CUTS = 64
# The most hashes that the scheduler keeps for each block of a cache.
HASHES_A_BLOCK = 8
# The order of eviction is used for this long for each session in it.
SORT_S_A_SESSION = 0.005

# Sessions

# A conversation is found by the hash of a block whose number is a multiple of this.
SESSION_KEY_STRIDE = 8
# A prompt this many times as long has a second key this many blocks earlier. In a shorter one that
# would often lie in a system prompt, which other conversations have too.
SECOND_KEY_BLOCKS = 32
# First turns with no id make way for all others while they have this share of the table.
LONE_SHARE_OF_SESSIONS = 0.25
# A prompt may be an edit in any of this many of its id's latest lines of turns. Further lines begin
# like those with no id. An id is taken to be shared once as many edits have proved false.
LINES_A_SESSION = 8
# The time between turns: until one has been seen, the least that counts, and a new one's weight.
FIRST_GAP_S = 30.0
LEAST_GAP_S = 0.1
GAP_SMOOTHING = 0.25
# Sessions whose usual gap is longer than this, as people's are, are learnt apart from agents'.
SLOW_GAP_S = 60.0
# When sessions come back is learnt from this many pauses, begun at least this far apart, and is
# fitted again this often. The prior, which is LRU, counts as this many.
RECENT_PAUSES = 2048
PAUSE_SAMPLE_S = 0.25
REFIT_PAUSES_S = 10.0
PRIOR_PAUSES = 4.0
# Idle time is told apart in this many spans, each ending this many times later than the last.
PAUSE_SPANS = 40
PAUSE_SPAN_RATIO = 1.25
# First turns with no id are saved only while this share of them have had a second.
LEAST_RETURN_SHARE = 0.01
# The sessions do not all fit once this share of the last fifty turns or so found their KV gone.
THRASHING_MISS_SHARE = 0.12
MISS_SMOOTHING = 0.02
MISS_HALF_LIFE_S = 120.0
# A turn that can compute its prompt in this share of the time left counts as having its KV.
COLD_SHARE_OF_TIME = 0.7
# One without KV then waits while those under way need this share of all tiers. Between its turns,
# a session counts for this many of its usual gaps, and at most this long.
WORKING_SET_SHARE = 0.88
HELD_GAPS = 20.0
LONGEST_HOLD_S = 150.0
# Once none has had a turn for this long, the workers have time for the others.
ALL_IDLE_S = 2.0
# It also waits while even the emptiest worker has this share of its blocks in use.
CROWDED_KV_SHARE = 0.7
# A session that is not wanted within this long is probably over.
ABANDONED_AFTER_S = 900.0

# Attached servers

# A prompt counts as cached for this long after its end, even if the server's news does not say so.
CACHE_NEWS_DELAY_S = 1.0
# A server's load is taken to last for this many steps of an answer.
FORESEEN_STEPS = 32
# A prefix is common once this many prompts go on from it differently. One conversation makes two
# by itself, if a turn changes the end of the last prompt.
COMMON_BRANCHES = 3
# Each further branch on every server that has it is worth computing this much of it on another.
SPREAD_TOKENS_A_BRANCH = 2000
# Of a request's weight in how busy its server has been.
RECENT_HALF_LIFE_S = 60.0

# The forecast of KV

# Most answers end far short of `max_tokens`, so only a ratio of it is expected. The ratio halves in
# about 140 quiet steps, and rises at each eviction that a fuller forecast would have avoided.
FIRST_GROWTH_RATIO = 0.3
LEAST_GROWTH_RATIO = 0.02
GROWTH_RATIO_DECAY = 0.995
GROWTH_RATIO_RISE = 0.05
# Steps that pass between being admitted and decoding, besides the prefill.
HAND_OFF_STEPS = 4
# A victim takes a step or two to leave, so it is picked this many tokens before a grant ends.
EVICTION_LEAD_TOKENS = 3

# Slack

# Predictions err, so each token is aimed this share of its target early.
TPOT_MARGIN = 0.2
# A decode this far behind its target no longer keeps prompts waiting while it catches up.
HOPELESS_LAG_MS = 500.0
# A worker launches a step this long before the last one ends, so a later order misses it.
LAUNCH_LEAD_S = 0.002
# Measuring slack walks over the decodes. To compare workers, a figure this old will do.
SLACK_FRESH_S = 0.03
# A smaller chunk is not worth a batch.
LEAST_CHUNK_TOKENS = 16
# A delay is spread over as many tokens as all but this share of a priority's recent answers had.
SHORT_ANSWER_SHARE = 0.005
FIRST_ANSWER_TOKENS = 8  # until enough have ended to tell
RECENT_ANSWERS = 512
ANSWERS_BETWEEN_SORTS = 16
TRACKED_PRIORITIES = 64

# Decodes that skip steps

# A prompt that would be late gets a burst of about this many long steps.
BURST_STEPS = 3
# Decodes skip steps for it for this long at most, which a reader hardly notices.
LONGEST_SKIP_S = 0.3
# For a more urgent answer they take turns this long, until a step takes this share of its target.
SKIP_TURN_S = 0.1
SKIP_SHARE_OF_TARGET = 0.85

# The decode throttle

# It starts once the queued prompts would take this long, so that a passing burst leaves it off.
THROTTLE_BACKLOG_MS = 200.0
# An answer must be this far ahead of its target, so that a hiccup does not make it late.
THROTTLE_LEAD_S = 0.3
# With a target of fewer steps than this, there is too little to gain.
THROTTLE_STEPS_A_TOKEN = 2.0
# It stays on while a step of all answers would take this share of the tightest target.
THROTTLE_SHARE_OF_TARGET = 0.8

# Timing

# The weight of a new measurement. One hiccup counts as no more than this many times off.
SMOOTHING = 0.1
OUTLIER = 3.0
# Guesses that hold until the first has been timed: a step, a network, PCIe and a server's token.
UNKNOWN_STEP_MS = 10.0
LINK_BYTES_PER_MS = 5e6
HOST_BYTES_PER_MS = 20e6
ANSWER_MS_PER_TOKEN = 25.0

# Faults

# A step or a transfer may take this many times its prediction before its timeout even begins.
SLOW_STEP = 5
SLOW_TRANSFER = 10
# So a stall is noticed at most a quarter of its timeout late.
CHECKS_PER_STALL_TIMEOUT = 4
# A worker's backoff doubles with each stall, up to this many timeouts.
LONGEST_BACKOFF = 32
# One failed transfer may be chance. After this many in a row a request runs whole on one worker.
HOPELESS_TRANSFERS = 2
# Workers that died under one request: from the first count it is kept apart from other suspects,
# so that an innocent one can clear itself, and at the second it fails.
SUSPECT_AFTER_DEATHS = 2
FATAL_DEATHS = 6
