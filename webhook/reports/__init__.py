"""What the commands find out, as data."""
