"""What to try for a kernel, and the records of what was found."""
