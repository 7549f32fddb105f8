"""A self-paced worker for tests of the scheduler."""

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.echo_worker import hello
from tests.support.rigs.server_rig import until

_SCRIPTED = ("release", "pull", "run", "evict", "swap_out", "swap_in")


class Server:
    """A self-paced worker that says only what the test tells it to."""

    def __init__(self, worker):
        self.worker = worker
        self._seen = 0

    @classmethod
    async def join(cls, rig, name="e", role="mixed", slots=4, adapters=(), **abilities):
        greeting = hello(name, role, max_sequences=slots)
        greeting.abilities.CopyFrom(pb.Abilities(self_paced=True, **abilities))
        greeting.model.adapters.extend(adapters)
        greeting.kv_address = ""
        worker = rig.attach(greeting, steps=0, ignore=_SCRIPTED)
        await until(lambda: worker.welcome)
        return cls(worker)

    async def order(self, kind):
        await until(lambda: len(self.worker.orders) > self._seen)
        order = self.worker.orders[self._seen]
        self._seen += 1
        assert order.WhichOneof("order") == kind
        return getattr(order, kind)

    def say(self, **fields):
        self.worker.send(report=pb.Report(**fields))

    def end(self, attempt, kind, **fields):
        self.say(updates=[pb.Update(attempt=attempt, kind=kind, **fields)])

    def relay(self, attempt, data, tokens=1, **head):
        reply = {"data": data, **head}
        self.say(relayed=[{"attempt": attempt, "reply": reply, "output_tokens": tokens}])

    def own(self, *announced, **events):
        kinds = [
            (pb.OwnEventKind.Value(f"OWN_EVENT_KIND_{k.upper()}"), h) for k, h in events.items()
        ]
        self.say(
            own={"announced": announced, "events": [{"kind": k, "handle": h} for k, h in kinds]}
        )
