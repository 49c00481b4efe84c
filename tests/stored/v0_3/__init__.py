"""What version 0.3 stored."""
