"""The inferer, the writer and the engine that inference configs name."""
