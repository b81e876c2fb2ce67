"""The trainer, its optimiser and its Ignite handlers."""
