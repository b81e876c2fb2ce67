"""Maintenance scripts: the generators of the reference pages and of the illustrations."""
