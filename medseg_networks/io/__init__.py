"""Files to arrays with their geometry, and back. No torch here."""
