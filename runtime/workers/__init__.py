"""Other processes and other machines, and the jobs that are sent to them."""
