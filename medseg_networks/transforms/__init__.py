"""The MONAI transforms that configs name."""
