"""The search, the index, and their exports."""
