"""What other programs import: the stubs, the client, the worker SDK and text handling."""
