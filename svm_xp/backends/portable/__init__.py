"""The definition of every primitive, in code that runs on any Array API library."""
