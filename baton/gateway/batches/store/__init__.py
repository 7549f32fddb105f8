"""Transactions on the tables of batches. Each function takes the connection first."""
