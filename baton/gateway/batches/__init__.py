"""OpenAI's Batches API: files of requests that run at a low priority and outlive their client."""
