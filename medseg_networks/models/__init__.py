"""Checkpoints, ensembles and pretrained weights."""
