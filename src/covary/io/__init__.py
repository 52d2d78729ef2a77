"""Tables in and out, and the training rows that methods read in blocks."""
