"""The clipping rules, one to a file, and the classes that they extend."""
