"""What every package uses: JSON, text, Usher's own names and the work budget. Pure."""
