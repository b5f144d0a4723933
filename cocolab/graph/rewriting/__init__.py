"""The simplifier: rules, the engine that applies them, and the search for counter-examples."""
