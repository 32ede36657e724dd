"""Wrappers for a task. They use only what the manual offers to anyone's middleware."""
