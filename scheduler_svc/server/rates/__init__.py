"""What tenants have used of their rate limits. It has no clock, and knows no request."""
