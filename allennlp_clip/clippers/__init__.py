"""The rules, one to a file. They import only what a user's rule can."""
