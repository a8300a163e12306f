"""What the engine knows of a Python optimizer, and how it runs one."""
