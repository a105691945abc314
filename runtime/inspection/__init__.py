"""What a session tells about itself: its steps, their times, and the plans that it might have."""
