"""The networks that the zoo defines, and the readers of everyone else's."""
