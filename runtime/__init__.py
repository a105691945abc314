"""Building a lowered program for a backend, planning its memory, and running it."""
