"""Building a bundle's JSON configs from its spec."""
