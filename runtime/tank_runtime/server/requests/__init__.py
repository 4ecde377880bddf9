"""What the routes share in reading a request and turning it into prompts."""
