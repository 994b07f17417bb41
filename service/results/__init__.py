"""What a job leaves in its folder, and the small views of that which the API and `--html` give."""
