"""The connected workers, and the orders and reports on their streams."""
