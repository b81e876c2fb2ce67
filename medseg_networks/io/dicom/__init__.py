"""DICOM: finding the series in an export, reading them, and writing results that refer to them."""
