"""What the models of `transformers` take and return."""
