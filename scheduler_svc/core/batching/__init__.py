"""What runs in each step: chunks of prompts, and grants to decode."""
