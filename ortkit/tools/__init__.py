"""What the commands other than `bench` do."""
