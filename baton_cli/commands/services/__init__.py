"""Commands that each run one service of a cluster."""
