"""What only virtual machines do."""
