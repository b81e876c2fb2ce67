"""Whole slides and their outlines. Nothing here holds a slide or its mask in one piece."""
