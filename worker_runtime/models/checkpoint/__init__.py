"""A Hugging Face checkpoint: its files, shape, weights and tokenizer."""
