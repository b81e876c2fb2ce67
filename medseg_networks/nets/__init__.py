"""The two networks and their parts. Feature maps are (batch, height, width, channels) throughout."""
