"""The papers' losses, in softmax and sigmoid forms."""
