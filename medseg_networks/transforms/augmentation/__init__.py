"""Augmentation of whole batches on the training device, with torch's random numbers drawn for each sample.

A batch is (B, C, H, W), or (B, C, D, H, W) for slabs, whose slices all get the same parameters. MONAI's random
transforms work on one sample at a time, on the CPU, and resample once for each transform.
"""
