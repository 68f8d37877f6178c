"""The kit that checks and times qat on a GPU."""
