"""The Ignite handlers of a training run."""
