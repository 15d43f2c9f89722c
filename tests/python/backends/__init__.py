"""What is particular to each back end."""
