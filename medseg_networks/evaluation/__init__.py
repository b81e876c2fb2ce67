"""Scoring masks against labels, and comparing the scores."""
