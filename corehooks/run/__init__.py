"""What a callback may know or ask of the loop, and the group that the loop calls."""
