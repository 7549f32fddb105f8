"""Whatever a worker says about itself, it is refused or the core can plan with it."""

from math import inf, nan

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.v1 import worker_pb2 as pb
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Batch
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.workers.hello import worker_spec
from tests.support.fakes.echo_worker import hello

PARTS = ("model", "budgets", "abilities", "step_costs")
COUNTS = st.sampled_from([0, 1, 2, 3, 64, 65_536, 2**31 - 1, 2**32 - 1])
VALUES = {
    int: COUNTS,
    bool: st.booleans(),
    float: st.sampled_from([0, 1e-320, 1, 1e10, -1, inf, nan]),
    str: st.text(max_size=4),
}
FIELDS = [
    (part, field.name, type(field.default_value))
    for part in PARTS
    for field in pb.Hello.DESCRIPTOR.fields_by_name[part].message_type.fields
    if not (field.is_repeated or field.message_type)
]


@st.composite
def greetings(draw):
    greeting = hello(role=draw(st.sampled_from(["prefill", "decode", "mixed"])))
    for part, name, kind in draw(st.lists(st.sampled_from(FIELDS), min_size=1, max_size=4)):
        setattr(getattr(greeting, part), name, draw(VALUES[kind]))
    return greeting


@settings(derandomize=True, deadline=None, max_examples=200)
@given(greetings())
def test_any_hello_is_refused_by_field_or_gets_orders_within_its_budget(greeting):
    try:
        spec = worker_spec(greeting)
    except Refusal as refused:
        assert refused.status.message.partition(".")[0] in PARTS
        return
    core = Scheduler(CoreSettings())
    worker = core.join(spec, 0.0, ())
    for index, prompt_tokens in enumerate((1, 40, 5000)):
        core.submit(Request(str(index), prompt_tokens, 0.0, max_tokens=1 + index), 0.0)
    for order in core.plan(0.0).orders.get(worker, ()):
        if isinstance(order, Batch) and (spec.can_chunk or len(order.chunks) > 1):
            assert 0 < sum(chunk.end - chunk.start for chunk in order.chunks) <= spec.batch_tokens
