"""What faults and floods cost, on real processes. docs/faults.md has the figures."""
