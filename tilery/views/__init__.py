"""What Tilery's objects look like in a notebook. Nothing here loads from a network."""
