"""Whole models, before and after `fuse`."""
