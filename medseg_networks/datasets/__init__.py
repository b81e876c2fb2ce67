"""Discovering, pairing and splitting cases. This package does not import torch."""
