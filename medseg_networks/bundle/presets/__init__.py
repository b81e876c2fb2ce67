"""The specs of the shipped bundles."""
