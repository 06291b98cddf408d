"""The algorithms of the stock forms, in TensorFlow's own ops."""
