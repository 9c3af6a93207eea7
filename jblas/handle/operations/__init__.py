"""What each routine does, whatever its types and however it is batched."""
