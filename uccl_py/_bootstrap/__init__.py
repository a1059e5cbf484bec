"""How the ranks of a communicator find each other, and choose their devices."""
