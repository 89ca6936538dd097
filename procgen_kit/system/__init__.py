"""The machine, its files and threads, and the folder of the user's code."""
