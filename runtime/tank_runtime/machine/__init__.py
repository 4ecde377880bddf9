"""What this machine has: its CPU, its GPU and their memory."""
