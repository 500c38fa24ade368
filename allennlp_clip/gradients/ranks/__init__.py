"""How gradients are spread over processes, and how those agree on a value."""
