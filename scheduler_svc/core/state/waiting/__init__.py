"""The order of the requests that wait, and the clocks of their waits."""
