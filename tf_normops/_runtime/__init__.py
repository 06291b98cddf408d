"""The compiled library, the choice of kernel or stock form, and TensorFlow's private API."""
