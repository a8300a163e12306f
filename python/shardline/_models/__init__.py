"""What the engine knows of a Python model: its tensors, its inputs and its first values."""
