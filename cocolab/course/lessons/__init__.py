"""The checkers: one module for each lesson, named `lNN_topic`."""
