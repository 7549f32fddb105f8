"""The gateway's text work: it sends token ids to the scheduler, and gets token ids back."""
