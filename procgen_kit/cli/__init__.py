"""The command line. It parses and prints, and imports torch and Ray only when a command needs them."""
