"""From a user's data to the settings of a bundle: reading every case, and choosing by what was found."""
