"""The OpenAI API: its routes, and the JSON of its requests and replies."""
