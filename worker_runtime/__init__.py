"""What both workers share: models, the paged KV pool, transports and the step loop."""
