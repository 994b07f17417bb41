"""What is known of a graph without running it: its shapes and its signature."""
