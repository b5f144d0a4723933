"""A graph as it lies in a `.coco` file."""
