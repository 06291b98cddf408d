"""The ops that the losses are built on."""
