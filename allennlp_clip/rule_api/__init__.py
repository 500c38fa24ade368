"""The classes that a rule's author extends."""
