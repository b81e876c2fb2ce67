"""Describing, creating, running and exporting bundles."""
