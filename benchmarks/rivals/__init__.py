"""What a user would do instead of training with keras_es."""
