"""How the core's CPU time grows with the fleet, the prompt and the queue, on the simulator."""
