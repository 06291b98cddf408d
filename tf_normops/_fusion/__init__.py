"""`fuse`, and how each kind of layer runs by our ops."""
