"""Each command reads its inputs, calls the Python function, and prints the result."""
