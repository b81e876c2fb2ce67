"""Programs that show how to use exported models."""
