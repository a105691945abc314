"""Building, checking and timing candidates, in other processes and on other machines."""
