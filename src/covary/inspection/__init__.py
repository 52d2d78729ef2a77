"""What can be said of a fitted model: its scores, a verdict on them, and its columns' effects."""
