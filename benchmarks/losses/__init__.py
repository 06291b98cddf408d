"""The losses, by themselves and in a step."""
