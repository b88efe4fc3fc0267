"""What a child has of its source's processes."""
