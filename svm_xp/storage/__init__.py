"""Models in files and pickles, and their conversion to other libraries."""
