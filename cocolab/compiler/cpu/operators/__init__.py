"""How each operator is lowered to steps."""
