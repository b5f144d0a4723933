"""The course: its exercises and their checkers."""
