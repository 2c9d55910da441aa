"""Graph passes that turn an objective into a `Program`, derivatives included."""
