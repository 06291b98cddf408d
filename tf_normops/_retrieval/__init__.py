"""What a retrieval model needs around its search: scores, and batches to train on."""
