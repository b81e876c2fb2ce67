"""The generators of the reference pages for the API, the commands and the config options."""
