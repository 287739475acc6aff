"""Training objectives: the loss, output transform, initial bias and metrics of a label type."""
