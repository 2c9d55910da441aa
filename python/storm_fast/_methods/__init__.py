"""Settings of the named methods, and the form in which engines receive them."""
