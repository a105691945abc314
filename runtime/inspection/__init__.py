"""What a session tells about itself: its steps and their times."""
