"""Text generation: a causal model's plans for a prompt and for a token, around one cache."""
