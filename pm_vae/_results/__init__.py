"""What a fitted approximation can be asked."""
