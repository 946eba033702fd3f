"""What several experiments share, and the machinery that runs them."""
