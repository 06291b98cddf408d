"""The normalisations by themselves."""
