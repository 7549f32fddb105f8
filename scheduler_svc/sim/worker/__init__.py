"""A modelled worker. It obeys the protocol, takes a profile's time, and checks every order.

Its parts mirror those of the real loop, in `baton.worker.loop`.
"""

from scheduler_svc.sim.worker.loop import DEFAULT_LOOP, LoopSettings, SimulatedWorker

__all__ = ["DEFAULT_LOOP", "LoopSettings", "SimulatedWorker"]
