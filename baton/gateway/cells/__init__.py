"""Spreads requests over cells. A cell is one scheduler, its standby and its workers."""
