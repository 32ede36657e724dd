"""Reading expressions, and writing them again in any dialect."""
