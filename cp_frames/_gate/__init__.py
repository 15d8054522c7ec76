"""From predictions and labels to counts, and from counts to a verdict."""
