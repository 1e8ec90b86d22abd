"""Teaching a network to act as another does: the loss, the loop and the scale of the values."""
