"""The scheduler as a state machine: events and the time go in, and orders come out.

It has no network, clock or telemetry, so the server, the simulator and the tests all drive this
same code. Start reading at `scheduler.py`.
"""
