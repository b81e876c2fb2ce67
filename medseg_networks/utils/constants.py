"""Values that several layers agree on."""

IGNORE_LABEL = 255  # marks the voxels of a label map that count in neither the loss nor the scores
