"""The papers' tables as data, and the training and scoring of their rows."""
