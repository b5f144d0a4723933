"""The README's table: what `accelerate` makes of five trained networks, beside their rivals."""
