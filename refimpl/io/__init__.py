"""Reading data files and saved objects, and writing a model for other programs."""
